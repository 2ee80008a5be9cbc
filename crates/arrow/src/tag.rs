//! What writers say about a tensor column in its field's metadata.
//!
//! arrow-rs has its own parser for the two Arrow tags, but spells `permutation` differently from the
//! specification and from PyArrow. This one reads both spellings and writes the specification's.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::Field;
use itertools::Itertools;
use kronfusion_core::{Axes, Labels, Shape, ensure, parse_labels};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{Error, Result};

const NAME_KEY: &str = "ARROW:extension:name";
const METADATA_KEY: &str = "ARROW:extension:metadata";
const FIXED_SHAPE: &str = "arrow.fixed_shape_tensor";
/// The field metadata key of a JSON list with one list of index labels per mode.
const LABELS_KEY: &str = "kronfusion:labels";
/// The field metadata key of the values' relative rounding error, where their type does not tell it.
pub(crate) const ROUNDING_KEY: &str = "kronfusion:rounding";

/// Where in its JSON each writer puts the shape. Ray has also written a pickle there, which is never opened.
const SHAPES: [(&str, &str); 6] = [
    (FIXED_SHAPE, "/shape"),
    ("ray.data.arrow_tensor", ""),
    ("ray.data.arrow_tensor_v2", ""),
    ("daft.super_extension", "/datatype/FixedShapeTensor/1"),
    ("daft.super_extension", "/datatype/FixedShapeSparseTensor/1"),
    ("datasets.features.features.Array", "/0"),
];

/// The meaning of a column's metadata. An untagged column has the default.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Tag {
    /// The shape in which the values are stored, if all rows have the same.
    pub stored_shape: Option<Shape>,
    /// Logical mode k is stored mode `permutation[k]`. Never the identity.
    pub permutation: Option<Vec<usize>>,
    /// The names of the logical modes.
    pub names: Option<Arc<[String]>>,
    /// The labels of their indices.
    pub labels: Option<Labels>,
    /// Whether sparse indices are differences from the one before.
    pub index_steps: bool,
    /// The rounding error, where the type does not tell it.
    pub rounding: Option<f64>,
}

impl Tag {
    /// Reads the metadata of a field.
    pub fn of(field: &Field) -> Result<Self> {
        let text = |key: &str| field.metadata().get(key).map(String::as_str);
        let name = text(NAME_KEY).unwrap_or_default();
        let json: Value =
            text(METADATA_KEY).and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
        let mut tag = Self {
            labels: text(LABELS_KEY)
                .map(|json| parse_labels(&serde_json::from_str(json).unwrap_or_default()))
                .transpose()?,
            index_steps: json.pointer("/datatype/FixedShapeSparseTensor/2") == Some(&Value::Bool(true)),
            rounding: text(ROUNDING_KEY)
                .and_then(|text| text.parse().ok())
                .filter(|error| (0.0..1.0).contains(error)),
            ..Self::default()
        };
        let writer =
            name.strip_suffix("DExtensionType").map_or(name, |name| name.trim_end_matches(char::is_numeric));
        let mut shapes =
            SHAPES.iter().filter(|(known, _)| *known == writer).filter_map(|(_, at)| json.pointer(at));
        let sizes = shapes.find_map(|sizes| serde_json::from_value::<Vec<i64>>(sizes.clone()).ok());
        ensure!(sizes.is_some() || name != FIXED_SHAPE, Input, "the {name} tag has no shape");
        tag.stored_shape = sizes.map(Shape::new).transpose()?;

        if name.starts_with("arrow.") {
            let permutation: Option<Vec<usize>> =
                member(&json, "permutation")?.or(member(&json, "permutations")?);
            let names: Option<Vec<String>> = member(&json, "dim_names")?;
            let orders = [
                tag.stored_shape.as_ref().map(Shape::order),
                permutation.as_ref().map(Vec::len),
                names.as_ref().map(Vec::len),
            ];
            let permutes = permutation.iter().all(|modes| modes.iter().copied().sorted().eq(0..modes.len()));
            ensure!(
                permutes && orders.iter().flatten().all_equal(),
                Input,
                "the shape, permutation and dim_names of the {name} tag do not agree"
            );
            tag.permutation = permutation.filter(|modes| !modes.is_sorted());
            tag.names = names.map(|names| tag.logical(&names).into());
        }
        Ok(tag)
    }

    /// One item per stored mode, in the order of the logical modes.
    pub(crate) fn logical<T: Clone>(&self, stored: &[T]) -> Vec<T> {
        self.permutation
            .as_ref()
            .map_or_else(|| stored.to_vec(), |modes| modes.iter().map(|&k| stored[k].clone()).collect())
    }

    /// The logical shape, if all rows have the same.
    pub fn shape(&self) -> Option<Shape> {
        Shape::new(self.logical(self.stored_shape.as_ref()?.sizes())).ok()
    }

    /// Fails unless values under the two tags mean the same.
    pub fn expect(&self, other: &Self) -> Result<()> {
        match (self.shape(), other.shape()) {
            (Some(ours), Some(theirs)) => {
                let axes = |tag: &Self, shape: Shape| {
                    Axes::from(shape).with_names(tag.names.clone())?.with_labels(tag.labels.clone())
                };
                axes(self, ours)?.unite(&axes(other, theirs)?)?;
            }
            (Some(shape), None) | (None, Some(shape)) => {
                return Err(Error::input(format!(
                    "one part is tagged with shape {shape} and another has no such tag"
                )));
            }
            // Rows tell the shape, but names and labels can contradict each other already.
            (None, None) => {
                let named = |names: &Arc<[String]>| {
                    Axes::from(Shape::new(names.iter().map(|_| 1))?).with_names(Some(names.clone()))
                };
                let labelled = |labels: &Labels| {
                    Axes::from(Shape::new(labels.iter().map(Vec::len))?).with_labels(Some(labels.clone()))
                };
                if let Some((ours, theirs)) = self.names.as_ref().zip(other.names.as_ref()) {
                    named(ours)?.unite(&named(theirs)?)?;
                }
                if let Some((ours, theirs)) = self.labels.as_ref().zip(other.labels.as_ref()) {
                    labelled(ours)?.unite(&labelled(theirs)?)?;
                }
            }
        }
        ensure!(
            (&self.permutation, self.index_steps) == (&other.permutation, other.index_steps),
            Input,
            "the parts store their cells in different orders; pass each through tensor(x, shape) first"
        );
        Ok(())
    }

    /// The metadata of an `arrow.fixed_shape_tensor` with these axes.
    pub(crate) fn metadata(axes: &Axes) -> HashMap<String, String> {
        let mut json = json!({ "shape": axes.shape().sizes() });
        if let Some(names) = axes.names() {
            json["dim_names"] = json!(names);
        }
        let labels = axes.labels().map(|labels| (LABELS_KEY, json!(labels).to_string()));
        let entries =
            [(NAME_KEY, FIXED_SHAPE.into()), (METADATA_KEY, json.to_string())].into_iter().chain(labels);
        entries.map(|(key, value)| (key.into(), value)).collect()
    }
}

fn member<T: DeserializeOwned>(json: &Value, key: &str) -> Result<Option<T>> {
    Option::<T>::deserialize(&json[key])
        .map_err(|error| Error::input(format!("the tensor tag has a bad {key}: {error}")))
}
