//! One schema for files that differ in the ways that writers make them differ, and in no way that changes a sample.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use datafusion::error::Result;
use datafusion::logical_expr::type_coercion::binary::type_union_resolution;
use itertools::Itertools;
use kronfusion_arrow::stored::Stored;
use kronfusion_arrow::{Hints, Layout, Tag, tensor};
use kronfusion_core::{Error, Fit, Grams};
use kronfusion_udfs::execution::to_datafusion;

use super::part::Part;

/// The name of a column that counts rows from 0, and is none of the user's.
pub const ROW_NUMBER: &str = "kronfusion row";

/// The columns of a table, and then [`ROW_NUMBER`].
pub fn numbered(schema: &Schema) -> SchemaRef {
    let numbers = Field::new(ROW_NUMBER, DataType::UInt64, false);
    Arc::new(Schema::new(schema.fields().iter().cloned().chain([numbers.into()]).collect_vec()))
}

/// The columns on which the parts disagree. Only a job that reads one of them fails.
#[derive(Debug, Default)]
pub(super) struct Faults(pub Vec<(String, Error)>);

impl Faults {
    fn add(&mut self, column: &str, fault: String) {
        if self.0.iter().all(|(known, _)| known != column) {
            self.0.push((column.into(), Error::Input(fault.into())));
        }
    }

    pub fn check<'a>(&self, columns: impl IntoIterator<Item = &'a str>) -> Result<()> {
        let fault = columns.into_iter().find_map(|column| self.0.iter().find(|(known, _)| known == column));
        fault.map_or(Ok(()), |(_, error)| Err(to_datafusion(error.clone())))
    }
}

/// The columns of all parts by name, and then the hive partitions that are not also columns.
pub(super) fn unite(parts: &[Part]) -> (Schema, Faults) {
    let mut faults = Faults::default();
    // An empty part may have been written before its types were known.
    let mut filled = parts.iter().filter(|part| part.rows() > 0).collect_vec();
    if filled.is_empty() {
        filled.extend(parts.first());
    }
    let (mut fields, mut places) = (Vec::<(Field, &Part, usize)>::new(), HashMap::new());
    for part in &filled {
        for field in part.metadata.schema().fields() {
            let at = *places.entry(field.name().as_str()).or_insert(fields.len());
            let Some((known, first, count)) = fields.get_mut(at) else {
                fields.push((plain(field), part, 1));
                continue;
            };
            let (name, a, b) = (field.name(), first.object.name(), part.object.name());
            match unite_fields(known, &plain(field)) {
                _ if std::ptr::eq(*first, *part) => {
                    faults.add(name, format!("{b}: it has two columns named \"{name}\""))
                }
                Ok(united) => *known = united,
                Err(fault) => faults.add(name, format!("column \"{name}\" of {a} and of {b}: {fault}")),
            }
            *count += 1;
        }
    }
    // Filling in NULL for a column of samples would skip a whole part without a word.
    let holds_samples = |field: &Field| Layout::could_hold(field.data_type()) || Grams::is(field.data_type());
    for (field, first, _) in
        fields.iter().filter(|(field, _, count)| *count < filled.len() && holds_samples(field))
    {
        if let Some(part) =
            filled.iter().find(|part| part.metadata.schema().column_with_name(field.name()).is_none())
        {
            let (name, has, lacks) = (field.name(), first.object.name(), part.object.name());
            faults.add(
                name,
                format!(
                    "{lacks} has no column \"{name}\", which {has} has; leave out the files of other tables"
                ),
            );
        }
    }
    let keys = parts
        .iter()
        .flat_map(|part| part.partitions.iter())
        .map(|(key, _)| key)
        .unique()
        .filter(|key| !places.contains_key(key.as_str()));
    let keys = keys.map(|key| Field::new(key, partition_type(parts, key), true)).collect_vec();
    (Schema::new(fields.into_iter().map(|(field, ..)| field).chain(keys).collect_vec()), faults)
}

/// Nullable, with its cells in plain order, and without a dictionary or a view of lists.
fn plain(field: &Field) -> Field {
    if let Some(settled) = kronfusion_arrow::settled(field) {
        return settled;
    }
    // Models of an earlier format get its later members as nulls, so that SQL can put old and new in one column.
    if let (DataType::Struct(stored), true) = (field.data_type(), Fit::is(field.data_type()))
        && let DataType::Struct(current) = Fit::data_type()
        && stored.len() < current.len()
        && stored.iter().zip(&current).all(|(stored, current)| stored.name() == current.name())
    {
        let members = stored.iter().chain(&current[stored.len()..]).cloned().collect();
        return nullable(field).with_data_type(DataType::Struct(members));
    }
    nullable(field)
}

fn nullable(field: &Field) -> Field {
    let data_type = match field.data_type() {
        DataType::Dictionary(_, values) => (**values).clone(),
        DataType::ListView(item) | DataType::LargeListView(item) => {
            DataType::LargeList(nullable(item).into())
        }
        other => other.clone(),
    };
    field.clone().with_nullable(true).with_data_type(data_type)
}

fn unite_fields(a: &Field, b: &Field) -> Result<Field, String> {
    if a == b || b.data_type().is_null() {
        return Ok(a.clone());
    }
    if a.data_type().is_null() {
        return Ok(b.clone());
    }
    Tag::of(a).and_then(|tag| tag.needs_reordering(&Tag::of(b)?)).map_err(|error| error.to_string())?;
    let rounding = |field: &Field| Layout::new(field, Hints::default()).ok()?.rounding();
    let mut united = a.clone().with_data_type(unite_types(a.data_type(), b.data_type())?);
    // Labels that only a later part has would otherwise never be compared with those of the next.
    b.metadata().iter().for_each(|(key, value)| {
        _ = united.metadata_mut().entry(key.clone()).or_insert_with(|| value.clone())
    });
    Ok(tensor::with_rounding(united, rounding(a).zip(rounding(b)).map(|(a, b)| a.max(b))))
}

fn unite_types(a: &DataType, b: &DataType) -> Result<DataType, String> {
    use DataType::{FixedSizeList, Float16, Float32, Float64, LargeList, List, Struct};
    let item = |a: &FieldRef, b: &FieldRef| {
        unite_types(a.data_type(), b.data_type()).map(|item| Arc::new(Field::new_list_field(item, true)))
    };
    Ok(match (a, b) {
        _ if a == b => a.clone(),
        (FixedSizeList(a, size), FixedSizeList(b, other)) if size == other => {
            FixedSizeList(item(a, b)?, *size)
        }
        (List(a) | LargeList(a) | FixedSizeList(a, _), List(b) | LargeList(b) | FixedSizeList(b, _)) => {
            LargeList(item(a, b)?)
        }
        (Struct(ours), Struct(theirs)) if ours.iter().any(|member| theirs.find(member.name()).is_some()) => {
            let member = |own: &FieldRef| match theirs.find(own.name()).zip(ours.find(own.name())) {
                Some(((_, b), (_, a))) => {
                    // Only whole columns are reordered.
                    Tag::of(a).and_then(|tag| tag.expect(&Tag::of(b)?)).map_err(|error| error.to_string())?;
                    unite_fields(&nullable(a), &nullable(b))
                }
                // Null in place of a member with samples would skip a whole part without a word.
                None if Tag::of(own).is_ok_and(|tag| tag.shape().is_some()) => {
                    Err(format!("only one has the member {}", own.name()))
                }
                None => Ok(nullable(own)),
            };
            Struct(ours.iter().chain(theirs).unique_by(|member| member.name()).map(member).try_collect()?)
        }
        (Float16, Float32) | (Float32, Float16) => Float32,
        // SQL would take the narrow float or the decimal, which rounds the other's values.
        _ if a.is_numeric() && b.is_numeric() && (a.is_floating() || b.is_floating()) => Float64,
        _ => {
            let alike = a.is_numeric() == b.is_numeric() && !a.is_nested() && !b.is_nested()
                || a.is_null()
                || b.is_null();
            let united = type_union_resolution(&[a.clone(), b.clone()]).filter(|_| alike);
            united.ok_or_else(|| format!("the types {a} and {b} do not go together"))?
        }
    })
}

/// A number if every value is one as it would be printed, so that `subject=007` stays text.
fn partition_type(parts: &[Part], key: &str) -> DataType {
    let values = || {
        parts
            .iter()
            .flat_map(|part| part.partitions.iter())
            .filter(|(found, _)| found == key)
            .filter_map(|(_, value)| value.as_deref())
    };
    let whole = |value: &str| value.parse::<i64>().is_ok_and(|number| number.to_string() == value);
    let fraction = |value: &str| {
        value.parse::<f64>().is_ok_and(|number| number.is_finite() && format!("{number:?}") == value)
    };
    match () {
        () if values().next().is_none() => DataType::Utf8,
        () if values().all(whole) => DataType::Int64,
        () if values().all(|value| whole(value) || fraction(value)) => DataType::Float64,
        () => DataType::Utf8,
    }
}
