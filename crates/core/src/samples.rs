//! A batch of samples, in the precision it was stored in.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::kernel::{self, Extremes, Real};
use crate::units::{Origin, Origins, hash};
use crate::{Result, Shape, Side, ensure};

/// How sample values are held. Arithmetic is always `f64`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Width {
    /// Four bytes a value.
    F32,
    /// Eight bytes a value.
    F64,
}

impl Width {
    /// The size of one value.
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F64 => 8,
        }
    }

    /// The largest relative error of rounding to this width.
    pub fn rounding(self) -> f64 {
        match self {
            Self::F32 => f64::from(f32::EPSILON) / 2.0,
            Self::F64 => f64::EPSILON / 2.0,
        }
    }
}

/// Whole row-major samples of one shape, back to back in a shared buffer.
#[derive(Debug, Clone)]
pub struct Samples {
    shape: Shape,
    width: Width,
    rounding: f64,
    bytes: Bytes,
    /// Known once [`Self::check_finite`] has passed, so that the values are looked through only once.
    extremes: Option<Box<Extremes>>,
    origins: Option<Arc<Origins>>,
}

/// Runs `$body` with `$values` bound to the `&[f32]` or `&[f64]` behind `$samples`.
macro_rules! with_values {
    ($samples:expr, |$values:ident| $body:expr) => {
        match $samples.width() {
            $crate::Width::F32 => {
                let $values: &[f32] = bytemuck::cast_slice($samples.bytes());
                $body
            }
            $crate::Width::F64 => {
                let $values: &[f64] = bytemuck::cast_slice($samples.bytes());
                $body
            }
        }
    };
}
pub(crate) use with_values;

struct Owned<T>(Vec<T>);

impl<T: Real> AsRef<[u8]> for Owned<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Samples {
    /// Takes native-endian values. They are copied only if they are not aligned.
    pub fn from_bytes(shape: Shape, width: Width, bytes: Bytes) -> Result<Self> {
        let (values, cells) = (bytes.len() / width.bytes(), shape.cells());
        ensure!(
            bytes.len().is_multiple_of(cells * width.bytes()),
            Input,
            "{values} values are not whole samples of shape {shape}, which has {cells} cells"
        );
        let aligned = bytes.as_ptr().align_offset(width.bytes()) == 0;
        let bytes = if aligned { bytes } else { concatenate([&bytes[..]].into_iter()) };
        Ok(Self { shape, width, rounding: width.rounding(), bytes, extremes: None, origins: None })
    }

    /// Takes `f32` or `f64` values.
    pub fn new<T: Real>(shape: Shape, values: Vec<T>) -> Result<Self> {
        Self::from_bytes(shape, T::WIDTH, Bytes::from_owner(Owned(values)))
    }

    /// States the relative rounding error of the type that the values came from: 0 for integers.
    pub fn with_rounding(self, rounding: f64) -> Self {
        Self { rounding, ..self }
    }

    /// States the key of each sample's unit and of its group, if it has those. `sides` has every group among them.
    pub fn with_keys<'a>(
        self,
        keys: impl Iterator<Item = [Option<&'a [u8]>; 2]>,
        sides: &Arc<[Side]>,
    ) -> Self {
        let keyed = |(origin, [unit, side]): (&Origin, [Option<&[u8]>; 2])| Origin {
            unit: unit.map_or(origin.sample, hash),
            side: side.map_or(0, hash),
            ..*origin
        };
        let each = self.origins().iter().zip(keys).map(keyed).collect();
        Self { origins: Some(Origins { each, sides: Arc::clone(sides) }.into()), ..self }
    }

    /// The origin of each sample.
    pub(crate) fn origins(&self) -> Cow<'_, [Origin]> {
        let own = |bytes: &[u8]| {
            let sample = hash(bytes);
            Origin { sample, unit: sample, side: 0 }
        };
        let found = || self.bytes.chunks(self.sample_bytes()).map(own).collect();
        self.origins.as_ref().map_or_else(found, |origins| Cow::Borrowed(&origins.each[..]))
    }

    /// The origins, if they do not follow from the values.
    pub(crate) fn stated_origins(&self) -> Option<&Origins> {
        self.origins.as_deref()
    }

    /// States the origins, if there is one for each sample.
    pub(crate) fn with_origins(self, each: Option<Vec<Origin>>) -> Self {
        let each = each.filter(|each| each.len() == self.len());
        Self { origins: each.map(|each| Origins { each, sides: Arc::default() }.into()), ..self }
    }

    /// The shape of each sample.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// How the values are held.
    pub fn width(&self) -> Width {
        self.width
    }

    /// The relative rounding error of the stored values.
    pub fn rounding(&self) -> f64 {
        self.rounding
    }

    /// The values, as native-endian bytes.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// The number of samples.
    pub fn len(&self) -> usize {
        self.bytes.len() / self.sample_bytes()
    }

    /// Whether there are no samples.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    fn sample_bytes(&self) -> usize {
        self.shape.cells() * self.width.bytes()
    }

    /// A range of the samples, sharing their buffer.
    pub fn slice(&self, range: Range<usize>) -> Self {
        let size = self.sample_bytes();
        self.with_rows(self.bytes.slice(range.start * size..range.end * size), range)
    }

    /// A copy of the chosen samples.
    pub fn take(&self, rows: &[usize]) -> Self {
        let size = self.sample_bytes();
        self.with_rows(
            concatenate(rows.iter().map(|row| &self.bytes[row * size..][..size])),
            rows.iter().copied(),
        )
    }

    /// One copy of some batches, of which there is at least one, all of one shape and width.
    pub(crate) fn join(batches: &[Self]) -> Self {
        let origins = batches[0]
            .origins
            .is_some()
            .then(|| batches.iter().flat_map(|samples| samples.origins().into_owned()).collect());
        batches[0]
            .with_rows(concatenate(batches.iter().map(|samples| &samples.bytes[..])), 0..0)
            .with_origins(origins)
    }

    /// Consecutive slices of at most `rows` samples.
    pub(crate) fn chunks(&self, rows: usize) -> impl Iterator<Item = Self> {
        let len = self.len();
        (0..len).step_by(rows).map(move |start| self.slice(start..len.min(start + rows)))
    }

    /// The same values, each sample as one long vector.
    pub(crate) fn flattened(&self) -> Self {
        Self { shape: self.shape.flattened(), ..self.clone() }
    }

    /// The same values in another shape with as many cells.
    pub fn reshaped(self, shape: Shape) -> Result<Self> {
        ensure!(shape.cells() == self.shape.cells(), Input, "shape {} cannot be read as {shape}", self.shape);
        Ok(Self { shape, ..self })
    }

    /// A copy whose mode k is mode `modes[k]` of these samples. `modes` must name each mode once.
    pub fn transposed(&self, modes: &[usize]) -> Result<Self> {
        let permutes = modes.iter().copied().sorted().eq(0..self.shape.order());
        ensure!(permutes, Input, "{modes:?} is no permutation of the modes of shape {}", self.shape);
        let shape = Shape::new(modes.iter().map(|&mode| self.shape.sizes()[mode]))?;
        let positions = shape.positions(&modes.iter().map(|&mode| self.shape.stride(mode)).collect_vec());
        self.gathered(shape, &positions)
    }

    /// A copy of another shape, whose cells are those at these positions.
    pub(crate) fn gathered(&self, shape: Shape, positions: &[usize]) -> Result<Self> {
        let gathered = with_values!(self, |values| {
            let mut moved = Vec::with_capacity(self.len() * positions.len());
            values
                .chunks(self.shape.cells())
                .for_each(|sample| moved.extend(positions.iter().map(|&at| sample[at])));
            Self::new(shape, moved)?
        });
        Ok(gathered.with_rounding(self.rounding))
    }

    /// All values, widened.
    pub fn to_f64(&self) -> Vec<f64> {
        with_values!(self, |values| values.iter().map(|value| value.widen()).collect())
    }

    /// Whether every value is finite. An accumulator that is given these very samples reuses the work.
    pub fn check_finite(&mut self) -> bool {
        self.extremes = self.extremes().map(Box::new);
        self.extremes.is_some()
    }

    pub(crate) fn is_finite(&self) -> bool {
        self.extremes.is_some() || with_values!(self, |values| kernel::all_finite(values))
    }

    /// The same samples with a NaN for each value that equals `code`, once that is rounded as they were.
    pub fn without(&self, code: f64) -> Result<Self> {
        fn replaced<T: Real>(shape: &Shape, values: &[T], code: T, nan: T) -> Result<Samples> {
            Samples::new(shape.clone(), values.iter().map(|&x| if x == code { nan } else { x }).collect())
        }
        let samples = match self.width {
            Width::F32 => replaced(&self.shape, bytemuck::cast_slice(&self.bytes), code as f32, f32::NAN),
            Width::F64 => replaced(&self.shape, bytemuck::cast_slice(&self.bytes), code, f64::NAN),
        };
        Ok(samples?.with_rounding(self.rounding))
    }

    /// The same samples with the value of `fill` for each cell that is NaN. It has one value, or one for each cell.
    pub(crate) fn filled(&self, fill: &[f64]) -> Result<Self> {
        if self.is_finite() {
            return Ok(self.clone());
        }
        let values = self
            .to_f64()
            .into_iter()
            .zip(fill.iter().cycle())
            .map(|(x, &fill)| if x.is_nan() { fill } else { x });
        Ok(Self::new(self.shape.clone(), values.collect())?.with_rounding(self.rounding))
    }

    /// `None` if a value is not finite.
    pub(crate) fn extremes(&self) -> Option<Extremes> {
        let find = || with_values!(self, |values| Extremes::of(values, self.shape.cells()));
        self.extremes.as_deref().copied().or_else(find)
    }

    /// The position and value of the first NaN or infinity.
    pub fn first_non_finite(&self) -> Option<(usize, f64)> {
        with_values!(self, |values| {
            if kernel::all_finite(values) {
                return None;
            }
            values.iter().map(|value| value.widen()).enumerate().find(|(_, value)| !value.is_finite())
        })
    }

    /// Some rows of these samples, given their values.
    fn with_rows(&self, bytes: Bytes, rows: impl Iterator<Item = usize>) -> Self {
        let origins = self.origins.as_deref().map(|Origins { each, sides }| {
            Origins { each: rows.map(|row| each[row]).collect(), sides: Arc::clone(sides) }.into()
        });
        Self {
            shape: self.shape.clone(),
            width: self.width,
            rounding: self.rounding,
            bytes,
            extremes: None,
            origins,
        }
    }
}

/// Joins byte strings in a buffer that is aligned for either width.
fn concatenate<'a>(parts: impl Iterator<Item = &'a [u8]> + Clone) -> Bytes {
    let len: usize = parts.clone().map(<[u8]>::len).sum();
    let mut buffer = vec![0f64; len.div_ceil(8)];
    let mut rest: &mut [u8] = bytemuck::cast_slice_mut(&mut buffer);
    for part in parts {
        let (head, tail) = rest.split_at_mut(part.len());
        head.copy_from_slice(part);
        rest = tail;
    }
    Bytes::from_owner(Owned(buffer)).slice(..len)
}
