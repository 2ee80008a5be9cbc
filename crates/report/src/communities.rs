//! Sets of nodes that are tied to each other more than to the rest, by the Louvain method
//! (Blondel, Guillaume, Lambiotte and Lefebvre, 2008).

use std::collections::BTreeMap;

use itertools::Itertools;

/// Two nodes and the weight between them.
pub type Tie = (usize, usize, f64);

/// The community of each node, numbered by falling size.
pub fn find(nodes: usize, ties: &[Tie]) -> Vec<usize> {
    let mut community = (0..nodes).collect_vec();
    loop {
        let merged = ties.iter().map(|&(i, j, weight)| (community[i], community[j], weight)).collect_vec();
        let Some(joined) = join_neighbours(nodes, &merged) else { break };
        community.iter_mut().for_each(|own| *own = joined[*own]);
    }
    let sizes = community.iter().copied().counts();
    let ranked = sizes.iter().sorted_by_key(|&(own, size)| (nodes - size, own));
    let ranks: BTreeMap<_, _> = ranked.enumerate().map(|(rank, (&own, _))| (own, rank)).collect();
    community.iter().map(|own| ranks[own]).collect()
}

/// Moves nodes one at a time to where they add most to the modularity. `None` if none moves.
fn join_neighbours(nodes: usize, ties: &[Tie]) -> Option<Vec<usize>> {
    let (mut neighbours, mut degrees) = (vec![Vec::new(); nodes], vec![0.0; nodes]);
    for (i, j, weight) in ties.iter().flat_map(|&(i, j, weight)| [(i, j, weight), (j, i, weight)]) {
        degrees[i] += weight;
        neighbours[i].extend((i != j).then_some((j, weight)));
    }
    let total: f64 = degrees.iter().sum();
    let (mut community, mut volumes, mut moved) = ((0..nodes).collect_vec(), degrees.clone(), false);
    for node in (0..nodes).cycle().take(12 * nodes) {
        let (own, mut pulls) = (community[node], BTreeMap::new());
        for &(other, weight) in &neighbours[node] {
            *pulls.entry(community[other]).or_insert(0.0) += weight;
        }
        volumes[own] -= degrees[node];
        let gain = |to: usize| pulls.get(&to).unwrap_or(&0.0) - volumes[to] * degrees[node] / total;
        let best =
            pulls.keys().fold(own, |best, &to| if gain(to) > gain(best) + 1e-12 * total { to } else { best });
        volumes[best] += degrees[node];
        (community[node], moved) = (best, moved || best != own);
    }
    moved.then_some(community)
}
