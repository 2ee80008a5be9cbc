//! The shape of a sample, and the names of its modes and indices.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use itertools::Itertools;

use crate::{Result, ensure};

/// The most modes a sample may have.
pub const MAX_ORDER: usize = 32;
/// The most cells a sample may have, which is what an Arrow fixed-size list can hold.
pub const MAX_CELLS: usize = i32::MAX as usize;

/// How the message begins when samples that belong together have different shapes.
pub const SHAPES_DIFFER: &str = "shapes differ";

/// The sizes d_1 × … × d_L of a row-major tensor: at least one mode, and none of them empty.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Shape(Arc<[usize]>);

impl Shape {
    /// Checks the sizes against [`MAX_ORDER`] and [`MAX_CELLS`].
    pub fn new<D>(sizes: impl IntoIterator<Item = D>) -> Result<Self>
    where
        D: TryInto<usize> + fmt::Display + Copy,
    {
        let given = sizes.into_iter().take(MAX_ORDER + 1).collect_vec();
        ensure!((1..=MAX_ORDER).contains(&given.len()), Input, "a shape has from 1 to {MAX_ORDER} modes");
        let sizes = given.iter().map(|&d| d.try_into().unwrap_or(0)).collect_vec();
        ensure!(!sizes.contains(&0), Input, "shape {} has a size below 1", given.iter().join("x"));
        let cells = sizes.iter().fold(1usize, |p, &d| p.saturating_mul(d));
        ensure!(
            cells <= MAX_CELLS,
            Input,
            "shape {} has more than {MAX_CELLS} cells",
            given.iter().join("x")
        );
        Ok(Self(sizes.into()))
    }

    /// The size d_k of each mode.
    pub fn sizes(&self) -> &[usize] {
        &self.0
    }

    /// The number of modes, L.
    pub fn order(&self) -> usize {
        self.0.len()
    }

    /// The number of cells, p.
    pub fn cells(&self) -> usize {
        self.0.iter().product()
    }

    /// The number of fibres that one sample has along a mode, m_k = p / d_k.
    pub fn fibres(&self, mode: usize) -> usize {
        self.cells() / self.0[mode]
    }

    /// The distance between cells whose indices differ by one in `mode`.
    pub fn stride(&self, mode: usize) -> usize {
        self.0[mode + 1..].iter().product()
    }

    /// The index in each mode of the cell at a row-major position.
    pub fn indices(&self, cell: usize) -> impl Iterator<Item = usize> {
        (0..self.order()).map(move |mode| cell / self.stride(mode) % self.0[mode])
    }

    /// Where each cell is, in row-major order, in a buffer with these strides.
    pub fn positions(&self, strides: &[usize]) -> Vec<usize> {
        let steps =
            self.sizes().iter().zip(strides).map(|(&d, &stride)| (0..d).map(|i| i * stride).collect());
        crate::grid::outer(&steps.collect::<Vec<Vec<_>>>(), 0, |a, b| a + b)
    }

    /// The same cells as one long mode.
    pub fn flattened(&self) -> Self {
        Self([self.cells()].into())
    }

    /// Σ d_k², the numbers in one matrix per mode.
    pub fn factor_entries(&self) -> usize {
        self.0.iter().fold(0, |sum: usize, &d| sum.saturating_add(d.saturating_mul(d)))
    }

    /// Converts a mode that a user counted from 1.
    pub fn mode(&self, counted_from_one: i64) -> Result<usize> {
        let order = self.order();
        ensure!(
            (1..=order as i64).contains(&counted_from_one),
            Input,
            "mode {counted_from_one} is out of range: shape {self} has modes 1 to {order}"
        );
        Ok(counted_from_one as usize - 1)
    }

    /// Fails unless samples of this shape suit a model of that one.
    pub(crate) fn expect_of_model(&self, model: &Self) -> Result<()> {
        ensure!(self == model, Input, "the samples have shape {self}, but the model has shape {model}");
        Ok(())
    }

    /// Fails unless `other` is the same shape.
    pub fn expect(&self, other: &Self) -> Result<()> {
        ensure!(
            self == other,
            Input,
            "{SHAPES_DIFFER}: {self} and {other}; select the rows of one shape, or group by it"
        );
        Ok(())
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0.iter().format("x"))
    }
}

/// One list of index labels per mode.
pub type Labels = Arc<[Vec<String>]>;

/// A shape with the names of its modes and the labels of its indices, where they are known.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Axes {
    shape: Shape,
    names: Option<Arc<[String]>>,
    labels: Option<Labels>,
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

    /// Takes on what `other` knows, and fails where the two give a cell different meanings.
    pub fn unite(&mut self, other: &Self) -> Result<()> {
        self.shape.expect(&other.shape)?;
        if let (Some(ours), Some(theirs)) = (self.names(), other.names()) {
            // Synonyms are harmless, but one name in two places means that a part is transposed.
            let moved = ours.iter().zip(theirs).any(|(a, b)| a != b && theirs.contains(a));
            ensure!(!moved, Input, "modes are in different orders: {ours:?} and {theirs:?}");
        }
        if let (Some(ours), Some(theirs)) = (&self.labels, &other.labels)
            && !Arc::ptr_eq(ours, theirs)
        {
            for (mode, (ours, theirs)) in ours.iter().zip(theirs.iter()).enumerate() {
                for (index, (a, b)) in (1..).zip(ours.iter().zip(theirs)) {
                    let mode = || self.describe_mode(mode);
                    ensure!(a == b, Input, "labels differ: {}, index {index} is both {a} and {b}", mode());
                }
            }
        }
        self.names = self.names.take().or_else(|| other.names.clone());
        self.labels = self.labels.take().or_else(|| other.labels.clone());
        Ok(())
    }

    /// Fails if samples with these axes have other cells in the places of a `model`'s of the same shape.
    ///
    /// A fit may have replaced the labels of its samples, so labels that mostly differ say nothing.
    pub fn expect_cells_of(&self, model: &Self) -> Result<()> {
        if self.shape != model.shape {
            return Ok(());
        }
        Self { labels: None, ..self.clone() }.unite(model)?;
        let pairs = self.labels().into_iter().flatten().zip(model.labels().into_iter().flatten());
        for (mode, (ours, theirs)) in pairs.enumerate().filter(|(_, (ours, theirs))| ours != theirs) {
            let known: HashSet<_> = theirs.iter().collect();
            let counted = (1..).zip(ours).all(|(number, label): (usize, _)| label.parse() == Ok(number));
            if !counted && 2 * ours.iter().filter(|label| known.contains(label)).count() > ours.len() {
                let at = ours.iter().zip(theirs).position(|(a, b)| a != b).unwrap_or(0);
                let (mode, index, a, b) = (self.describe_mode(mode), at + 1, &ours[at], &theirs[at]);
                return Err(crate::Error::Input(format!(
                    "{mode}, index {index} is {a} in the samples but {b} in the model; give the indices in the model's order"
                )));
            }
        }
        Ok(())
    }

    /// A mode as messages name it: "mode 2 (gene)".
    pub fn describe_mode(&self, mode: usize) -> String {
        match self.names() {
            Some(names) => format!("mode {} ({})", mode + 1, names[mode]),
            None => format!("mode {}", mode + 1),
        }
    }

    /// Indices as messages name them: "mode 2 (gene), index 5 (CD3E)".
    pub(crate) fn describe_indices(&self, mode: usize, indices: &[usize]) -> String {
        const SHOWN: usize = 8;
        let one = |&index: &usize| match self.labels() {
            Some(labels) => format!("index {} ({})", index + 1, labels[mode][index]),
            None => format!("index {}", index + 1),
        };
        let mut text =
            format!("{}, {}", self.describe_mode(mode), indices.iter().take(SHOWN).map(one).join(", "));
        if indices.len() > SHOWN {
            text += &format!(" and {} more", indices.len() - SHOWN);
        }
        text
    }
}
