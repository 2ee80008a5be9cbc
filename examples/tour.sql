-- A walk through the SQL functions: kronfusion sql --file examples/tour.sql

CREATE VIEW trials AS SELECT * FROM 'examples/data/trials.parquet';

-- The maximum-likelihood model of all samples.
CREATE TABLE fitted AS SELECT flip_flop(x) AS model FROM trials;
SELECT model['shape'] AS shape, model['n'] AS n, model['converged'] AS converged FROM fitted;

-- Which channels are linked? A sparse model gives a graph, with its penalty chosen for you.
SELECT e['source'] AS source, e['target'] AS target, round(e['partial_correlation'], 2) AS strength
FROM (SELECT unnest(edges(tlasso(x), 1)) AS e FROM trials);

-- Which samples are odd? A typical one of 48 cells is at a distance of about 7.
SELECT id, round(mahalanobis(x, (SELECT model FROM fitted)), 1) AS distance
FROM trials ORDER BY distance DESC LIMIT 3;

-- Do the two sites differ?
SELECT fisher_rao(flip_flop(x) FILTER (WHERE site = 'north'), flip_flop(x) FILTER (WHERE site = 'south')) AS distance
FROM trials;

-- Statistics are small and merge exactly, so they can be stored and fitted later.
CREATE TABLE by_site AS SELECT site, tensor_grams(x) AS grams FROM trials GROUP BY site;
SELECT cardinality(edges(teralasso(grams, {rho: 0.05}))) AS edges FROM by_site;

-- One factor can be estimated from a subset of the other mode's indices (Corollary 1.12 of Franks et al.).
-- Here the channels' factor comes from the first two of the eight times, and is compared with the full estimate.
WITH cells AS (
    SELECT id, (k - 1) / 8 + 1 AS channel, (k - 1) % 8 + 1 AS time, x[k] AS v
    FROM trials CROSS JOIN generate_series(1, 48) AS positions (k)
), early AS (
    SELECT tensor_agg(v, [channel, time], [6, 2]) AS x FROM cells WHERE time <= 2 GROUP BY id
)
SELECT round(edges(flip_flop(x), 1)[1]['partial_correlation'], 2) AS from_two_times,
    (SELECT round(edges(model, 1)[1]['partial_correlation'], 2) FROM fitted) AS from_all
FROM early;
