//! The sqllogictest files in `integration/sql`, each at one partition and at several with tiny batches.

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::error::DataFusionError;
use datafusion::prelude::SessionContext;
use sqllogictest::{AsyncDB, DBOutput, DefaultColumnType, Runner};

use crate::support::{Scratch, repository};

struct Database(SessionContext);

#[async_trait]
impl AsyncDB for Database {
    type Error = DataFusionError;
    type ColumnType = DefaultColumnType;

    async fn run(&mut self, sql: &str) -> Result<DBOutput<DefaultColumnType>, DataFusionError> {
        let frame = self.0.sql(sql).await?;
        let types = vec![DefaultColumnType::Any; frame.schema().fields().len()];
        Ok(DBOutput::Rows { types, rows: frame.collect().await?.iter().flat_map(rows).collect() })
    }

    async fn shutdown(&mut self) {}
}

fn rows(batch: &RecordBatch) -> Vec<Vec<String>> {
    let options = FormatOptions::default().with_null("NULL");
    let columns: Vec<_> =
        batch.columns().iter().map(|column| ArrayFormatter::try_new(column, &options).unwrap()).collect();
    (0..batch.num_rows())
        .map(|row| columns.iter().map(|column| column.value(row).to_string()).collect())
        .collect()
}

async fn run(name: &str) {
    for (partitions, batch_size) in [(1, 8192), (4, 7)] {
        let (scratch, ctx) = (Scratch::new(), kronfusion::session());
        let script = std::fs::read_to_string(repository().join("integration/sql").join(name)).unwrap();
        let script = format!(
            "statement ok\nSET datafusion.execution.target_partitions = {partitions}\n\n\
             statement ok\nSET datafusion.execution.batch_size = {batch_size}\n\n\
             statement ok\nCREATE VIEW trials AS SELECT * FROM 'SCRATCH/trials.parquet'\n\n{script}"
        );
        let mut runner = Runner::new(|| async { Ok(Database(ctx.clone())) });
        let script = script.replace("SCRATCH/", scratch.path("x").to_str().unwrap().trim_end_matches('x'));
        let mut failures = Vec::new();
        for record in sqllogictest::parse_with_name(&script, name).unwrap() {
            failures
                .extend(runner.run_async(record).await.err().map(|error| error.display(false).to_string()));
        }
        assert!(failures.is_empty(), "with {partitions} partitions:\n{}", failures.join("\n"));
    }
}

macro_rules! files {
    ($($name:ident),+) => {$(
        #[tokio::test(flavor = "multi_thread")]
        async fn $name() {
            run(concat!(stringify!($name), ".slt")).await;
        }
    )+};
}

files!(estimators, models, tensors, refusals);
