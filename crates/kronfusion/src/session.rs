//! Adding kronfusion to a context, and making one.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{
    DynamicFileCatalog, Session, TableProvider, TableProviderFactory, UrlTableFactory,
};
use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::execution::memory_pool::FairSpillPool;
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use datafusion::execution::{FunctionRegistry, SessionStateBuilder};
use datafusion::logical_expr::CreateExternalTable;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::join_selection::JoinSelection;
use datafusion::prelude::{SessionConfig, SessionContext};
use kronfusion_udfs::execution::{ShapeLiterals, TensorChecks, machine_memory};
use kronfusion_udfs::{Progress, aggregate_functions, scalar_functions};

use crate::ParquetTable;
use crate::input::SamplesFunction;
use crate::plan::{HoldModels, InFileOrder, ModelsBelowUnnest, TensorPlans, UnorderedWindowsFirst};
use crate::sources::{self, Dialect};
use crate::store::{CloudStores, Redirects};
use crate::words::Words;

const SAMPLES: &str = "samples";

/// Adds the SQL functions and their planning rules to a context.
///
/// The context keeps its configuration, catalogs, functions and query planner, and its SQL gets no new access
/// to files. Call this before preparing statements, which DataFusion does not carry over to a new state.
pub fn register(ctx: &SessionContext) {
    let state = ctx.state_ref();
    let mut state = state.write();
    if !state.physical_optimizers().iter().any(|rule| rule.name() == TensorPlans.name()) {
        *state = with_rules(
            SessionStateBuilder::new_from_existing(state.clone()).with_session_id(state.session_id().into()),
            InFileOrder { streams: false },
        )
        .build();
    }
    // Registering fails only for a registry that cannot be changed, which a session's is not.
    scalar_functions().into_iter().for_each(|function| _ = state.register_udf(function.into()));
    aggregate_functions().into_iter().for_each(|function| _ = state.register_udaf(function.into()));
    if !state.table_functions().contains_key(SAMPLES) {
        state.register_udtf(SAMPLES, Arc::new(SamplesFunction { reads_files: false }));
    }
}

fn with_rules(mut builder: SessionStateBuilder, order: InFileOrder) -> SessionStateBuilder {
    builder.expr_planners().get_or_insert_default().insert(0, Arc::new(ShapeLiterals));
    // Type coercion gives every input of a union the tags of the first, so the check has to come before it.
    builder.analyzer().get_or_insert_default().rules.insert(0, Arc::new(TensorChecks));
    builder.analyzer().get_or_insert_default().rules.push(Arc::new(UnorderedWindowsFirst));
    let rules = &mut builder.physical_optimizers().get_or_insert_default().rules;
    if let Some(at) = rules.iter().position(|rule| rule.name() == JoinSelection::new().name()) {
        rules.insert(at + 1, Arc::new(HoldModels));
    }
    let builder = builder.with_optimizer_rule(Arc::new(ModelsBelowUnnest));
    builder.with_physical_optimizer_rule(Arc::new(order)).with_physical_optimizer_rule(Arc::new(TensorPlans))
}

/// A ready context with the default [`Settings`].
pub fn session() -> SessionContext {
    Settings::default().session()
}

/// How a ready context uses the machine.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Settings {
    /// The partitions of a scan; by default one per core. Solvers use rayon's global pool.
    pub threads: Option<usize>,
    /// The size of the memory pool; by default 60% of what the machine or its container has.
    pub memory_limit: Option<usize>,
    /// Send no credentials to object stores, as public buckets need.
    pub anonymous: bool,
    /// Where queries report how far they have got.
    pub progress: Arc<Progress>,
    /// How the problems and notes of results spell settings; by default as SQL does.
    #[doc(hidden)]
    pub words: Words,
}

impl Settings {
    /// A context with the functions, in which `FROM 'path'` reads any file, folder, glob or URL.
    ///
    /// Its SQL can read whatever this process can, so do not give it queries that you do not trust.
    pub fn session(self) -> SessionContext {
        let mut config = SessionConfig::new().with_information_schema(true).with_extension(self.progress);
        let redirects = Arc::new(Redirects::default());
        config.set_extension(Arc::clone(&redirects));
        self.words.add_to(&mut config);
        let execution = &mut config.options_mut().execution;
        execution.target_partitions = self.threads.unwrap_or(execution.target_partitions);
        // Row groups of tensors must be cut by size, which only the serial writer does.
        execution.parquet.allow_single_file_parallelism = false;
        execution.parquet.max_row_group_bytes = "33554432".parse().ok();

        let limit = self.memory_limit.unwrap_or(machine_memory() / 5 * 3);
        execution.sort_spill_reservation_bytes =
            execution.sort_spill_reservation_bytes.min(limit / 16 / execution.target_partitions);
        let memory_pool = Arc::new(FairSpillPool::new(limit));
        let object_store_registry = Arc::new(CloudStores::new(self.anonymous, redirects));
        // The default runtime makes no files until it spills, so building it cannot fail.
        let runtime = RuntimeEnvBuilder::new().build().unwrap_or_default();
        let runtime = Arc::new(RuntimeEnv { memory_pool, object_store_registry, ..runtime });

        let builder = SessionStateBuilder::new().with_config(config).with_runtime_env(Arc::clone(&runtime));
        let mut state = with_rules(builder.with_default_features(), InFileOrder { streams: true }).build();
        let tables = Arc::new(ParquetTables(runtime));
        state.table_factories_mut().insert("PARQUET".into(), Arc::clone(&tables) as _);
        state.register_catalog_list(Arc::new(DynamicFileCatalog::new(
            Arc::clone(state.catalog_list()),
            tables,
        )));
        state.register_udtf(SAMPLES, Arc::new(SamplesFunction { reads_files: true }));
        let ctx = SessionContext::new_with_state(state);
        register(&ctx);
        ctx
    }
}

/// A size in bytes, from text such as `256M`.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let text = text.to_ascii_uppercase();
    let text = text.trim_end_matches(['B', 'I']);
    let scaled = (1..)
        .zip(['K', 'M', 'G', 'T'])
        .find_map(|(power, unit)| Some((text.strip_suffix(unit)?, 1024f64.powi(power))));
    let (number, unit) = scaled.unwrap_or((text, 1.0));
    let bytes = number
        .trim()
        .parse::<f64>()
        .ok()
        .map(|number| number * unit)
        .filter(|&bytes| bytes >= f64::from(1 << 20));
    bytes
        .map(|bytes| bytes as usize)
        .ok_or_else(|| "a size is at least 1M, and is written as in 256M or 4G".into())
}

/// A plain word that is no file is a table that is being created, or a misspelt one.
pub(crate) fn is_path(name: &str) -> bool {
    name.contains(['/', '\\', '.', '*']) || std::path::Path::new(name).exists()
}

/// Opens the tables that SQL names by their path.
#[derive(Debug)]
struct ParquetTables(Arc<RuntimeEnv>);

#[async_trait]
impl UrlTableFactory for ParquetTables {
    async fn try_new(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        if !is_path(name) {
            return Ok(None);
        }
        sources::open(&self.0, &[name], &Dialect::default()).await?.table(false).map(Some)
    }
}

#[async_trait]
impl TableProviderFactory for ParquetTables {
    async fn create(&self, _: &dyn Session, command: &CreateExternalTable) -> Result<Arc<dyn TableProvider>> {
        if !command.schema.fields().is_empty() {
            return plan_err!(
                "the columns of a Parquet table come from its files; leave the list of columns out"
            );
        }
        Ok(Arc::new(ParquetTable::open(&self.0, &command.locations).await?))
    }
}
