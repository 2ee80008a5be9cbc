//! Prints the seconds of one job through the Rust library: `timed JOB FILE OPTIONS [MODEL]`.

use std::error::Error;
use std::sync::Arc;
use std::time::Instant;

use datafusion::functions_aggregate::expr_fn::count;
use datafusion::logical_expr::scalar_subquery;
use datafusion::prelude::col;
use kronfusion::frontend::{Hints, Layout};
use kronfusion::{expr_fn, read_parquet};
use kronfusion_core::{Method, Options, Samples, flip_flop};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let [job, file, options, model @ ..] = &words[..] else { return Err("arguments are missing".into()) };
    let mut began = Instant::now();
    let (ctx, options, x) = (kronfusion::session(), serde_json::from_str(options)?, col("x"));
    let table = read_parquet(&ctx, &[file]).await?;
    let result = match job.as_str() {
        name if let Some(method) = Method::named(name) => {
            table.aggregate(vec![], vec![expr_fn::estimate(method, x, options)])?
        }
        "groups" => table.aggregate(vec![col("g")], vec![expr_fn::flip_flop(x, options)])?,
        "log_likelihood" | "whiten" => {
            let model = scalar_subquery(Arc::new(read_parquet(&ctx, model).await?.into_unoptimized_plan()));
            let function = if job == "whiten" { expr_fn::whiten } else { expr_fn::log_likelihood };
            let results = function(x, model, options);
            // As in the benchmark's SQL, whitened samples are counted and not kept.
            if job == "whiten" {
                table.aggregate(vec![], vec![count(results)])?
            } else {
                table.select([results])?
            }
        }
        _ => table.select([x])?,
    };
    let batches = result.collect().await?;
    if job == "in_memory" {
        let all = datafusion::arrow::compute::concat_batches(batches[0].schema_ref(), &batches)?;
        let tensors = Layout::new(all.schema_ref().field(0), Hints::default())?.read(all.column(0))?;
        let samples: &Samples = &tensors.runs[0].samples;
        flip_flop(samples, &Options::default())?;
        began = Instant::now();
        flip_flop(samples, &Options::default())?.model()?;
    }
    println!("{}", began.elapsed().as_secs_f64());
    Ok(())
}
