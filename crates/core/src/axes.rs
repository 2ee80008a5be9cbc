//! The names of a sample's modes and the labels of their indices, which say what each cell is.

use std::collections::HashMap;
use std::sync::Arc;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{Error, Matrix, Part, Place, Result, Samples, Shape, bail, ensure, grid};

/// One list of index labels per mode.
pub type Labels = Arc<[Vec<String>]>;

/// A shape with the names of its modes and the labels of its indices, where they are known.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "Spelt", try_from = "Spelt")]
pub struct Axes {
    shape: Shape,
    names: Option<Arc<[String]>>,
    labels: Option<Labels>,
}

type Spelt = (Vec<usize>, Option<Vec<String>>, Option<Vec<Vec<String>>>);

impl From<Axes> for Spelt {
    fn from(axes: Axes) -> Self {
        (axes.shape.sizes().to_vec(), axes.names().map(<[_]>::to_vec), axes.labels().map(<[_]>::to_vec))
    }
}

impl TryFrom<Spelt> for Axes {
    type Error = Error;

    fn try_from((sizes, names, labels): Spelt) -> Result<Self> {
        Self::from(Shape::new(sizes)?).with_names(names.map(Into::into))?.with_labels(labels.map(Into::into))
    }
}

impl From<Shape> for Axes {
    fn from(shape: Shape) -> Self {
        Self { shape, names: None, labels: None }
    }
}

impl Axes {
    /// Names the modes, unless `names` is `None`.
    pub fn with_names(mut self, names: Option<Arc<[String]>>) -> Result<Self> {
        if let Some(names) = names {
            let (count, shape) = (names.len(), &self.shape);
            ensure!(count == shape.order(), Input, "{count} mode names do not fit shape {shape}");
            self.names = Some(names);
        }
        Ok(self)
    }

    /// Labels the indices, unless `labels` is `None`. A mode with an empty list gets numbers.
    pub fn with_labels(mut self, labels: Option<Labels>) -> Result<Self> {
        if let Some(mut labels) = labels {
            if labels.len() == self.shape.order() && labels.iter().any(Vec::is_empty) {
                let numbered = |(own, &d): (&Vec<String>, &usize)| {
                    if own.is_empty() {
                        (1..=d).map(|index| index.to_string()).collect()
                    } else {
                        own.clone()
                    }
                };
                labels = labels.iter().zip(self.shape.sizes()).map(numbered).collect();
            }
            ensure!(
                labels.iter().map(Vec::len).eq(self.shape.sizes().iter().copied()),
                Input,
                "the labels are for shape {}, but the samples have shape {}; give one list per mode, \
                 with one label per index",
                labels.iter().map(Vec::len).join("x"),
                self.shape
            );
            self.labels = Some(labels);
        }
        Ok(self)
    }

    /// The sizes of the modes.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The name of each mode.
    pub fn names(&self) -> Option<&[String]> {
        self.names.as_deref()
    }

    /// The labels of each mode's indices.
    pub fn labels(&self) -> Option<&[Vec<String>]> {
        self.labels.as_deref()
    }

    /// The label of an index, or else its number from 1.
    pub fn label(&self, mode: usize, index: usize) -> String {
        self.labels().map_or_else(|| (index + 1).to_string(), |labels| labels[mode][index].clone())
    }

    /// The same axes, with any names and labels that only `other` has. The two are known to be in one order.
    pub fn completed_by(self, other: &Self) -> Self {
        let (names, labels) = (self.names.or(other.names.clone()), self.labels.or(other.labels.clone()));
        Self { shape: self.shape, names, labels }
    }

    /// How to put cells with these axes in the order of `target`, or `None` if they are in that order.
    ///
    /// Modes go by their names and indices by their labels, and by their places where either side has none.
    /// Labels that are not those of `target` are refused.
    pub fn alignment(&self, target: &Self) -> Result<Option<Alignment>> {
        if self == target {
            return Ok(None);
        }
        let modes = self.modes_of(target)?;
        target.shape.expect(&Shape::new(modes.iter().map(|&mode| self.shape.sizes()[mode]))?)?;
        let of_mode = |(to, &from): (usize, &usize)| match self.labels().zip(target.labels()) {
            Some((ours, theirs)) => places_of(&ours[from], &theirs[to]).map_err(|index| {
                let (ours, theirs) = (&ours[from], &theirs[to]);
                let absent = theirs.iter().find(|label| !ours.contains(label)).unwrap_or(&theirs[index]);
                Error::Input(crate::message![
                    "labels differ: ", target.mode(to),
                    format!(" has {} on one side and {absent} on the other", ours[index]);
                    "use the same indices, or give both the same ", Part::setting("labels")
                ])
            }),
            None => Ok((0..target.shape.sizes()[to]).collect()),
        };
        let indices: Vec<Vec<usize>> = modes.iter().enumerate().map(of_mode).try_collect()?;
        let in_order = modes.is_sorted() && indices.iter().all(|indices| indices.is_sorted());
        Ok((!in_order).then(|| Alignment::new(&self.shape, &target.shape, modes, indices)))
    }

    /// The same for samples and a model, with an error that says which is which.
    pub fn alignment_to_model(&self, model: &Self) -> Result<Option<Alignment>> {
        self.alignment(model).map_err(|error| match error {
            Error::ShapesDiffer(_) => Error::Input(
                format!("the samples have shape {}, but the model has shape {}", self.shape, model.shape)
                    .into(),
            ),
            other => other.map(|message| message.after("the samples do not suit the model, as their ")),
        })
    }

    /// Which of these modes each mode of `target` is.
    fn modes_of(&self, target: &Self) -> Result<Vec<usize>> {
        let in_place = (0..self.shape.order()).collect();
        let Some((ours, theirs)) = self.names().zip(target.names()) else { return Ok(in_place) };
        // Synonyms are harmless, but one name in two places means that a side is transposed.
        if !ours.iter().zip(theirs).any(|(a, b)| a != b && theirs.contains(a)) {
            return Ok(in_place);
        }
        let found = theirs.iter().filter_map(|name| ours.iter().position(|own| own == name)).collect_vec();
        if found.len() != ours.len() || !found.iter().all_unique() {
            bail!(Input, "modes are in different orders: {ours:?} and {theirs:?}");
        }
        Ok(found)
    }

    /// A mode, as a part of a message: "mode 2 (gene)".
    pub fn mode(&self, mode: usize) -> Part {
        self.indices(mode, &[])
    }

    /// Indices, as a part of a message: "mode 2 (gene), index 5 (CD3E)".
    pub(crate) fn indices(&self, mode: usize, indices: &[usize]) -> Part {
        let indices = indices.iter().map(|&index| self.index(mode, index)).collect();
        Part::Place(Place { mode, name: self.names().map(|names| names[mode].clone()), indices })
    }

    /// The cell at a row-major position, as a part of a message: "\[Cz, 40\]".
    pub fn cell(&self, position: usize) -> Part {
        Part::Cell(
            self.shape.indices(position).enumerate().map(|(mode, index)| self.index(mode, index)).collect(),
        )
    }

    fn index(&self, mode: usize, index: usize) -> crate::message::Index {
        (index, self.own_labels(mode).map(|labels| labels[index].clone()))
    }

    /// The labels of a mode, unless they only number its indices from 1.
    pub fn own_labels(&self, mode: usize) -> Option<&[String]> {
        self.labels().map(|labels| &labels[mode][..]).filter(|labels| !counts_from(1, labels))
    }
}

/// Whether labels are just the numbers from `first` on.
fn counts_from(first: usize, labels: &[String]) -> bool {
    (first..).zip(labels).all(|(number, label)| label.parse() == Ok(number))
}

/// The place among `ours` of each of `theirs`, which are as many; or else one of ours that they lack.
fn places_of(ours: &[String], theirs: &[String]) -> Result<Vec<usize>, usize> {
    let in_place = || (0..ours.len()).collect();
    if ours == theirs {
        return Ok(in_place());
    }
    let by_key = |key: &dyn Fn(&String) -> String| {
        let known: HashMap<_, _> = theirs.iter().map(key).zip(0usize..).collect();
        let mut places = vec![None; ours.len()];
        for (index, label) in ours.iter().enumerate() {
            let repeated = places[*known.get(&key(label)).ok_or(index)?].replace(index).is_some();
            if repeated {
                return Err(index);
            }
        }
        Ok(places.into_iter().flatten().collect())
    };
    // One writer spells a coordinate 2 and another 2.0.
    let number =
        |label: &String| label.parse::<f64>().map_or_else(|_| label.clone(), |x| (x + 0.0).to_string());
    by_key(&String::clone).or_else(|_| by_key(&number)).or_else(|index| {
        // A mode without labels is numbered from 1, and a long table often counts from 0. Those are places, not
        // names, unless the other side has some of the same numbers.
        let are_places = |one: &[String], other: &[String]| {
            let shares_none = !other.iter().any(|label| one.contains(label));
            counts_from(1, one) && (shares_none || counts_from(0, other))
                || counts_from(0, one) && other.iter().all(|label| label.parse::<f64>().is_err())
        };
        if are_places(ours, theirs) || are_places(theirs, ours) { Ok(in_place()) } else { Err(index) }
    })
}

/// A reordering of the modes and indices of tensors.
#[derive(Debug, Clone)]
pub struct Alignment {
    shape: Shape,
    /// New mode k is old mode `modes[k]`, and its index i is old index `indices[k][i]`.
    modes: Vec<usize>,
    indices: Vec<Vec<usize>>,
    strides: Vec<usize>,
}

impl Alignment {
    fn new(from: &Shape, to: &Shape, modes: Vec<usize>, indices: Vec<Vec<usize>>) -> Self {
        let strides = modes.iter().map(|&mode| from.stride(mode)).collect();
        Self { shape: to.clone(), modes, indices, strides }
    }

    /// Where each new cell was.
    fn positions(&self) -> Vec<usize> {
        let steps = |(indices, stride): (&Vec<usize>, &usize)| indices.iter().map(|i| i * stride).collect();
        grid::outer(&self.indices.iter().zip(&self.strides).map(steps).collect::<Vec<Vec<_>>>(), 0, |a, b| {
            a + b
        })
    }

    /// Samples in the new order.
    pub fn samples(&self, samples: &Samples) -> Result<Samples> {
        samples.gathered(self.shape.clone(), &self.positions())
    }

    /// Puts the cells of whole samples back in the old order.
    pub fn undo(&self, values: &[f64]) -> Vec<f64> {
        let (positions, mut old) = (self.positions(), vec![0.0; values.len()]);
        for (new, old) in values.chunks(positions.len()).zip(old.chunks_mut(positions.len())) {
            positions.iter().zip(new).for_each(|(&at, &value)| old[at] = value);
        }
        old
    }

    /// A value for each cell in the new order. One value for all stays as it is.
    pub(crate) fn cells<T: Copy>(&self, values: &[T]) -> Vec<T> {
        if values.len() == 1 {
            values.to_vec()
        } else {
            self.positions().iter().map(|&at| values[at]).collect()
        }
    }

    /// For each new mode, the old mode and the old place of each index.
    pub(crate) fn modes(&self) -> impl Iterator<Item = (usize, &[usize])> {
        self.modes.iter().copied().zip(self.indices.iter().map(Vec::as_slice))
    }

    /// The matrix of each mode in the new order.
    pub(crate) fn matrices<'a>(&self, old: impl Fn(usize) -> &'a Matrix) -> Vec<Matrix> {
        self.modes().map(|(mode, indices)| crate::linalg::submatrix(old(mode), indices)).collect()
    }
}
