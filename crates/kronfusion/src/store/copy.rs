//! `COPY`, with a target that appears whole or not at all.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Column, exec_err, plan_err};
use datafusion::error::Result;
use datafusion::functions::core::expr_fn::coalesce;
use datafusion::logical_expr::dml::CopyTo;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, cast, lit};
use datafusion::prelude::SessionContext;
use itertools::Itertools;
use url::Url;
use walkdir::WalkDir;

use super::faults::exists;
use super::publish::{earlier, files_below, rename};
use super::{Address, Location, Output};

/// Runs a `COPY` that reads the files at `inputs`. Returns its count of rows.
pub(crate) async fn copy(
    ctx: &SessionContext,
    mut copy: CopyTo,
    inputs: Vec<Address>,
    overwrite: bool,
) -> Result<Vec<RecordBatch>> {
    let target = std::mem::take(&mut copy.output_url);
    let one_file =
        !target.ends_with('/') && Path::new(&target).extension().is_some() && copy.partition_by.is_empty();
    let output = match one_file {
        true => Output::prepare(ctx, &target, overwrite).await?,
        false => Output { place: Location::parse(&ctx.runtime_env(), &target)?, overwrite },
    };
    output.spare(inputs)?;
    let folder = (!one_file).then(|| Folder::checked(&output, &copy)).transpose()?;
    let stage = output.stage()?;
    let staged = stage.path().join("output");
    let url = match folder {
        Some(_) => fs::create_dir(&staged).map(|()| Url::from_directory_path(&staged))?,
        None => Url::from_file_path(&staged),
    };
    copy.output_url = url.map_err(|()| output.unwritable("its path is not absolute"))?.into();
    copy.options.insert("single_file_output".into(), one_file.to_string());
    // A key that is also written to the files is read from there, and must keep its type.
    let keeps_keys =
        copy.options.get("execution.keep_partition_by_columns").map(|keep| keep.trim() == "true");
    let keeps_keys = keeps_keys.unwrap_or(ctx.copied_config().options().execution.keep_partition_by_columns);
    let copy = if keeps_keys || copy.partition_by.is_empty() { copy } else { with_named_nulls(copy)? };
    let count = ctx.execute_logical_plan(LogicalPlan::Copy(copy)).await?.collect().await?;
    folder.iter().filter(|_| !keeps_keys).try_for_each(|_| rename_null_partitions(&staged))?;
    match folder.filter(|folder| !folder.keys.is_empty() && folder.path.exists()) {
        Some(folder) => folder.replace_partitions(&staged)?,
        None => output.publish(&staged).await?,
    }
    Ok(count)
}

/// The name that every reader knows for a NULL key. DataFusion refuses to write it, so folders get it afterwards.
const HIVE_NULL: &str = "__HIVE_DEFAULT_PARTITION__";
const STAND_IN: &str = "__KRONFUSION_NULL_PARTITION__";

fn rename_null_partitions(staged: &Path) -> Result<()> {
    // A folder is renamed after all that is in it.
    for entry in WalkDir::new(staged).contents_first(true).into_iter().collect_vec() {
        let entry = entry.map_err(std::io::Error::from)?;
        let name = entry.file_name().to_string_lossy();
        if let Some((key, value @ ("" | "NULL"))) = name.split_once('=') {
            return exec_err!(
                "the partition {key} = '{value}' would be read back as NULL; give those rows another key"
            );
        }
        if let Some(key) = name.strip_suffix(STAND_IN) {
            fs::rename(entry.path(), entry.path().with_file_name(format!("{key}{HIVE_NULL}")))?;
        }
    }
    Ok(())
}

/// DataFusion would file a NULL key under 0 or under the empty string.
fn with_named_nulls(mut copy: CopyTo) -> Result<CopyTo> {
    let named = |column: Column| match copy.partition_by.contains(&column.name) {
        true => coalesce(vec![cast(Expr::Column(column.clone()), DataType::Utf8), lit(STAND_IN)])
            .alias(column.name),
        false => Expr::Column(column),
    };
    let columns = copy.input.schema().columns().into_iter().map(named).collect_vec();
    copy.input = Arc::new(LogicalPlanBuilder::from(copy.input).project(columns)?.build()?);
    Ok(copy)
}

/// A target that is a folder of parts.
struct Folder<'a> {
    output: &'a Output,
    path: &'a Path,
    extension: String,
    keys: Vec<String>,
}

impl<'a> Folder<'a> {
    fn checked(output: &'a Output, copy: &CopyTo) -> Result<Self> {
        let name = &output.place.name;
        let Some(path) = &output.place.address.local else {
            return plan_err!(
                "{name}: a folder on an object store cannot appear in one step; COPY to one file"
            );
        };
        let folder =
            Self { output, path, extension: copy.file_type.get_ext(), keys: copy.partition_by.clone() };
        if folder.keys.is_empty() {
            return folder.may_replace(path).map(|()| folder);
        }
        let is_alike = |file: &PathBuf| {
            let names = file
                .strip_prefix(path)
                .unwrap_or(file)
                .iter()
                .map(|name| name.to_string_lossy())
                .collect_vec();
            let keys =
                names.iter().rev().skip(1).rev().map(|name| name.split('=').next().unwrap_or_default());
            keys.eq(&folder.keys) || names.iter().any(|name| name.starts_with(['.', '_']))
        };
        if let Some(file) = folder.files(path)?.iter().find(|file| !is_alike(file)) {
            return exec_err!(
                "{name}: it holds {}, which is no part of a table partitioned by {}; choose another folder",
                file.display(),
                folder.keys.join(", ")
            );
        }
        Ok(folder)
    }

    fn files(&self, path: &Path) -> Result<Vec<PathBuf>> {
        if path.exists() {
            files_below(path).map_err(|error| self.output.unwritable(error))
        } else {
            Ok(Vec::new())
        }
    }

    /// Checks that replacing the folder, or one in it, loses nothing unasked.
    fn may_replace(&self, path: &Path) -> Result<()> {
        let name = Path::new(&self.output.place.name).join(path.strip_prefix(self.path).unwrap_or(path));
        let (name, files) = (name.components().as_path().display(), self.files(path)?);
        if !files.is_empty() && !self.output.overwrite {
            return Err(exists(&name.to_string()));
        }
        match files.iter().find(|file| file.extension().is_none_or(|found| *found != *self.extension)) {
            Some(file) => exec_err!(
                "{name}: replacing it would remove {}, which is no part of a table; choose another folder",
                file.display()
            ),
            None => Ok(()),
        }
    }

    /// Moves each partition that was written into place, and keeps all others. A failure undoes the moves.
    fn replace_partitions(&self, staged: &Path) -> Result<()> {
        let files = self.files(staged)?;
        let written =
            files.iter().filter_map(|file| file.parent()?.strip_prefix(staged).ok()).unique().collect_vec();
        written.iter().try_for_each(|partition| self.may_replace(&self.path.join(partition)))?;
        for (done, partition) in written.iter().enumerate() {
            let target = self.path.join(partition);
            let moved = fs::create_dir_all(target.parent().unwrap_or(self.path))
                .and_then(|()| rename(&staged.join(partition), &target, self.output.overwrite));
            if let Err(error) = moved {
                for partition in &written[..done] {
                    _ = fs::rename(self.path.join(partition), staged.join(partition));
                    _ = fs::rename(earlier(&staged.join(partition)), self.path.join(partition));
                }
                return Err(self.output.unmoved(error));
            }
        }
        Ok(())
    }
}
