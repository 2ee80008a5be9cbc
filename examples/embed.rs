//! kronfusion inside a DataFusion pipeline of your own: `cargo run -p kronfusion-examples --example embed`.

use datafusion::error::Result;
use datafusion::prelude::{SessionContext, col, lit};
use kronfusion::{Fit, Stored, expr_fn};
use serde_json::json;

const TRIALS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/data/trials.parquet");

/// Fits one site's samples, and prints the strongest edges between channels.
#[tokio::main]
pub async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let ctx = SessionContext::new();
    kronfusion::register(&ctx);

    // Any DataFrame with a tensor column will do. This one has the fast scan behind it.
    let trials = kronfusion::read_parquet(&ctx, &[TRIALS]).await?;
    let model = expr_fn::teralasso(col("x"), json!({ "edges": [5, 7] }));
    let batches =
        trials.filter(col("site").eq(lit("north")))?.aggregate(vec![], vec![model])?.collect().await?;

    let fit = Fit::from_row(batches[0].column(0), 0)?.ok_or("there are no samples")?;
    for edge in fit.model()?.edges(Some(0), 5) {
        let (source, target) = (fit.axes.label(0, edge.i), fit.axes.label(0, edge.j));
        println!("{source} -- {target}: {:+.2}", edge.partial_correlation);
    }
    Ok(())
}
