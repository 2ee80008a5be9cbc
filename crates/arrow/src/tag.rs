//! What writers say about a tensor column in its field's metadata.
//!
//! arrow-rs has its own parser for the two Arrow tags, but spells `permutation` differently from the
//! specification and from PyArrow. This one reads both spellings and writes the specification's.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::Field;
use itertools::Itertools;
use kronfusion_core::{Axes, Labels, Shape, bail, ensure, parse_labels};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{Error, Result};

const NAME_KEY: &str = "ARROW:extension:name";
const METADATA_KEY: &str = "ARROW:extension:metadata";
const VARIABLE_SHAPE: &str = "arrow.variable_shape_tensor";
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

/// Where Daft says that the indices of its two kinds of sparse tensor are offsets.
const DAFT_OFFSETS: [&str; 2] = ["/datatype/FixedShapeSparseTensor/2", "/datatype/SparseTensor/1"];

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
            index_steps: DAFT_OFFSETS.iter().any(|at| json.pointer(at) == Some(&Value::Bool(true))),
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

    /// Fails unless values under the two tags are the same cells in the same order.
    pub fn expect(&self, other: &Self) -> Result<()> {
        let stored_alike = (&self.permutation, self.index_steps) == (&other.permutation, other.index_steps);
        ensure!(
            !self.needs_reordering(other)? && stored_alike,
            Input,
            ["the parts store their cells or labels in different orders";
                "read their files as one table, which aligns them"]
        );
        Ok(())
    }

    /// Whether values under the two tags are in different orders. Fails if they are not the same cells.
    pub fn needs_reordering(&self, other: &Self) -> Result<bool> {
        let differ = |axes: &dyn Fn(&Self) -> Option<Axes>| {
            let alignment = axes(self).zip(axes(other)).map(|(ours, theirs)| theirs.alignment(&ours));
            Ok::<_, Error>(alignment.transpose()?.flatten().is_some())
        };
        match (self.shape(), other.shape()) {
            (Some(_), Some(_)) => differ(&|tag| {
                Axes::from(tag.shape()?)
                    .with_names(tag.names.clone())
                    .ok()?
                    .with_labels(tag.labels.clone())
                    .ok()
            }),
            (Some(shape), None) | (None, Some(shape)) => {
                bail!(Input, "one part is tagged with shape {shape} and another has no such tag")
            }
            // Rows tell the shape, but names and labels can contradict each other already.
            (None, None) => {
                let names = differ(&|tag| {
                    Axes::from(Shape::new(tag.names.as_ref()?.iter().map(|_| 1)).ok()?)
                        .with_names(tag.names.clone())
                        .ok()
                })?;
                let labels = differ(&|tag| {
                    let sizes = tag.labels.as_ref()?.iter().map(|mode| mode.len().max(1));
                    Axes::from(Shape::new(sizes).ok()?).with_labels(tag.labels.clone()).ok()
                })?;
                ensure!(
                    !names && !labels,
                    Input,
                    "modes or labels are in different orders, and there is no fixed shape"
                );
                Ok(false)
            }
        }
    }

    /// The metadata that keeps the names and labels for a column whose rows have their own shapes.
    pub(crate) fn without_shape(&self) -> HashMap<String, String> {
        let names = self.names.iter().flat_map(|names| {
            [
                (NAME_KEY, VARIABLE_SHAPE.into()),
                (METADATA_KEY, json!({ "dim_names": &names[..] }).to_string()),
            ]
        });
        let labels = self.labels.iter().map(|labels| (LABELS_KEY, json!(&labels[..]).to_string()));
        names.chain(labels).map(|(key, value)| (key.into(), value)).collect()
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
