//! The table function `samples`, which gives SQL every layout of the command line.

use std::sync::{Arc, LazyLock};

use datafusion::catalog::{TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::common::{TableReference, exec_datafusion_err, plan_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SessionState;
use datafusion::logical_expr::Expr;
use datafusion::prelude::{SessionContext, ident};
use itertools::Itertools;
use kronfusion_udfs::execution::{OrFail, to_json};
use serde_json::{Map, Value};
use tokio::runtime::{Builder, Handle, Runtime, RuntimeFlavor};

use super::{Input, Selected, Table};
use crate::sources;

/// `samples('table', {settings})` has a row for each sample: its other columns, and then the tensor `x`.
#[derive(Debug)]
pub(crate) struct SamplesFunction {
    /// Whether a name that is no table's may be a path.
    pub reads_files: bool,
}

impl TableFunctionImpl for SamplesFunction {
    fn call_with_args(&self, args: TableFunctionArgs<'_, '_>) -> Result<Arc<dyn TableProvider>> {
        let constant = |argument: &Expr| argument.as_literal().map_or(Ok(Value::Null), to_json);
        let arguments = args.exprs().iter().map(constant).collect::<Result<Vec<_>>>()?;
        let (name, settings) = match &arguments[..] {
            [Value::String(name)] => (name, Map::new()),
            [Value::String(name), Value::Object(settings)] => (name, settings.clone()),
            _ => {
                return plan_err!(
                    "the call is samples('table or path' [, settings]), as in samples('eeg.csv', {{sample: 'epoch', modes: 'time', columns: '*'}})"
                );
            }
        };
        let Some(state) = args.session().as_any().downcast_ref::<SessionState>() else {
            return plan_err!("samples needs a session of DataFusion's own");
        };
        // The shape and the labels are part of the result's type, so the index columns are read while planning.
        wait(self.select(SessionContext::new_with_state(state.clone()), name, settings))
    }
}

impl SamplesFunction {
    async fn select(
        &self,
        ctx: SessionContext,
        name: &str,
        mut settings: Map<String, Value>,
    ) -> Result<Arc<dyn TableProvider>> {
        let mut options =
            ["missing", "missing_value"].into_iter().filter_map(|name| settings.remove_entry(name)).collect();
        let input =
            Input::parse(&settings, 1).and_then(|input| input.with_options(&mut options, false)).or_fail()?;
        let table = match self.reads_files && crate::session::is_path(name) && !is_table(&ctx, name) {
            true => Table::of(&*sources::open(&ctx.runtime_env(), &[name], &input.dialect).await?, false)?,
            false => {
                Table { name: name.into(), provider: ctx.table_provider(TableReference::from(name)).await? }
            }
        };
        let Selected { frame, samples, sources, .. } = input.select(&ctx, &table).await?;
        let sources: std::collections::HashSet<_> = sources.iter().collect();
        let others = frame
            .schema()
            .fields()
            .iter()
            .map(|field| field.name())
            .filter(|name| !sources.contains(name) && *name != "x");
        let columns = others.map(ident).chain([samples.alias("x")]).collect_vec();
        Ok(frame.select(columns)?.into_view())
    }
}

/// The catalog of a session that reads files would open a path, with no regard to its dialect.
fn is_table(ctx: &SessionContext, name: &str) -> bool {
    let reference = TableReference::from(name);
    ctx.state()
        .schema_for_ref(reference.clone())
        .is_ok_and(|schema| schema.table_names().iter().any(|own| own == reference.table()))
}

/// Planning cannot await. A runtime of one thread would stand still meanwhile, so then another does the work.
fn wait<T: Send>(work: impl Future<Output = Result<T>> + Send) -> Result<T> {
    static SPARE: LazyLock<std::io::Result<Runtime>> =
        LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build());
    if let Some(handle) =
        Handle::try_current().ok().filter(|handle| handle.runtime_flavor() == RuntimeFlavor::MultiThread)
    {
        return tokio::task::block_in_place(|| handle.block_on(work));
    }
    let spare =
        SPARE.as_ref().map_err(|error| exec_datafusion_err!("no thread could be started: {error}"))?;
    let outcome = std::thread::scope(|scope| scope.spawn(|| spare.block_on(work)).join());
    outcome
        .unwrap_or_else(|_| Err(DataFusionError::Internal("reading the index columns has panicked".into())))
}
