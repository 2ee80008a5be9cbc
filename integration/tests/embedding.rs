//! The functions in a context that is not ours.

use std::sync::Arc;

use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::datatypes::Float64Type;
use datafusion::datasource::MemTable;
use datafusion::prelude::{ParquetReadOptions, SessionConfig, SessionContext, col};
use kronfusion::{Fit, Stored, expr_fn};
use kronfusion_core::{Options, Samples, Shape, Width, flip_flop};
use serde_json::json;

use crate::support::{Scratch, drifting, tensors};

fn fit(batches: Vec<RecordBatch>) -> Fit {
    Fit::from_row(batches[0].column(0), 0).unwrap().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn register_keeps_the_context_and_works_on_every_source() {
    let ctx =
        SessionContext::new_with_config(SessionConfig::new().with_target_partitions(3).with_batch_size(11));
    let (scratch, values) = (Scratch::new(), drifting(&[3, 4], 200));
    let batch = tensors(&[3, 4], values.clone(), Width::F64);
    ctx.register_table(
        "memory",
        Arc::new(
            MemTable::try_new(batch.schema(), vec![vec![batch.slice(0, 70)], vec![batch.slice(70, 130)]])
                .unwrap(),
        ),
    )
    .unwrap();
    let (id, rules) = (ctx.session_id(), ctx.state().physical_optimizers().len());
    kronfusion::register(&ctx);
    kronfusion::register(&ctx);
    assert_eq!(
        (ctx.state().session_id(), ctx.copied_config().batch_size(), ctx.state().physical_optimizers().len()),
        (&*id, 11, rules + 3)
    );

    scratch.write("samples.parquet", &batch, 64);
    let path = scratch.path("samples.parquet").display().to_string();
    assert!(ctx.sql(&format!("SELECT * FROM '{path}'")).await.is_err());
    ctx.register_parquet("stock", &path, ParquetReadOptions::default().skip_metadata(false)).await.unwrap();
    ctx.register_parquet("untagged", &path, ParquetReadOptions::default()).await.unwrap();
    ctx.register_table("ours", kronfusion::read_parquet(&ctx, &[&path]).await.unwrap().into_view()).unwrap();

    let expected =
        flip_flop(&Samples::new(Shape::new([3, 4]).unwrap(), values).unwrap(), &Options::default()).unwrap();
    for query in [
        "(x) FROM memory",
        "(x) FROM stock",
        "(x) FROM untagged WHERE id >= 0",
        "(tensor(x, [3, 4])) FROM untagged",
        "(x) FROM ours",
    ] {
        let found = fit(ctx.sql(&format!("SELECT flip_flop{query}")).await.unwrap().collect().await.unwrap());
        assert!(
            found.n == 200 && found.model().unwrap().thompson(expected.model().unwrap()).unwrap() < 1e-5,
            "{query}"
        );
    }

    // The stock scan would merge these.
    scratch.write("mixed/a.parquet", &batch, 64);
    scratch.write("mixed/b.parquet", &tensors(&[4, 3], drifting(&[4, 3], 20), Width::F64), 64);
    ctx.register_parquet("mixed", scratch.path("mixed").to_str().unwrap(), ParquetReadOptions::default())
        .await
        .unwrap();
    let error = async { ctx.sql("SELECT flip_flop(x) FROM mixed").await?.collect().await }.await.unwrap_err();
    assert!(error.to_string().contains("3x4 and 4x3"), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn dataframes_have_the_same_functions() {
    let (scratch, ctx) = (Scratch::new(), kronfusion::session());
    let trials =
        kronfusion::read_parquet(&ctx, &[scratch.path("trials.parquet").to_str().unwrap()]).await.unwrap();
    let models = vec![
        expr_fn::flip_flop(col("x"), json!({})).alias("dense"),
        expr_fn::tlasso(col("x"), json!({"rho": 0})).alias("free"),
    ];
    let distance = trials
        .aggregate(vec![], models)
        .unwrap()
        .select([expr_fn::thompson(col("dense"), col("free"))])
        .unwrap();
    assert!(distance.collect().await.unwrap()[0].column(0).as_primitive::<Float64Type>().value(0) < 1e-4);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_joined_model_is_packed_below_the_join() {
    let (scratch, ctx) = (Scratch::new(), kronfusion::session());
    ctx.sql(&format!(
        "CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION '{}'",
        scratch.path("trials.parquet").display()
    ))
    .await
    .unwrap();
    ctx.sql("CREATE TABLE m AS SELECT site, flip_flop(x) AS model FROM t GROUP BY site").await.unwrap();
    for query in [
        "SELECT mahalanobis(x, model) FROM t JOIN m USING (site)",
        "SELECT whiten(x, model) FROM t LEFT JOIN m USING (site)",
        "SELECT t.site, avg(log_likelihood(x, model)) FROM t, m GROUP BY t.site",
        "SELECT site, partial_traces(x, model) FROM t JOIN m USING (site) GROUP BY site",
    ] {
        let plan = ctx.sql(query).await.unwrap().into_optimized_plan().unwrap().display_indent().to_string();
        assert!(plan.find("Join").unwrap() < plan.find("pack_model").unwrap(), "{plan}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_store_may_have_objects_for_its_folders() {
    use datafusion::object_store::{ObjectStoreExt, memory::InMemory};
    let (store, ctx) = (InMemory::new(), kronfusion::session());
    for marker in ["eeg", "eeg/2026_01", "eeg/2026_01/t.parquet", "eeg/part_1"] {
        store.put(&marker.into(), "".into()).await.unwrap();
    }
    let part = std::fs::read(Scratch::new().path("trials.parquet")).unwrap();
    store.put(&"eeg/2026_01/t.parquet/0.parquet".into(), part.into()).await.unwrap();
    ctx.register_object_store(&"memory://lab".parse().unwrap(), Arc::new(store));
    assert_eq!(
        kronfusion::read_parquet(&ctx, &["memory://lab/eeg/"]).await.unwrap().count().await.unwrap(),
        400
    );
}

#[test]
fn containers_of_one_account_are_different_stores() {
    let mut settings = kronfusion::Settings::default();
    settings.anonymous = true;
    let stores = settings.session().runtime_env().object_store_registry.clone();
    // Making a store sends no request.
    let store = |name: &str| {
        stores.get_store(&format!("abfs://{name}@account.dfs.core.windows.net").parse().unwrap())
    };
    assert!(store("first").unwrap().to_string().contains("first"));
    assert!(store("second").unwrap().to_string().contains("second"));
}
