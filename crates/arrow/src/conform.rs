//! Putting the cells of a stored column in the plain order of its table.
//!
//! A tag can say that the modes are permuted, or that sparse indices are offsets. SQL's expressions drop tags, and
//! would leave such values to be misread. So a scan undoes these, and aligns parts whose labels are in other orders.

use arrow::array::{Array, ArrayRef};
use arrow::datatypes::Field;
use kronfusion_core::{Alignment, Shape, Width};

use crate::{Hints, Layout, Result, Tag, tensor};

/// The field of a column whose values are right without their tag, or `None` if this one's are already.
pub fn settled(field: &Field) -> Option<Field> {
    let layout = Layout::new(field, Hints::default()).ok().filter(Layout::leans_on_tag)?;
    let settled = match layout.axes().ok()? {
        Some(axes) => tensor::field(field.name(), Some(&axes), layout.width()),
        None => tensor::field(field.name(), None, layout.width())
            .with_metadata(Tag::of(field).ok()?.without_shape()),
    };
    Some(tensor::with_rounding(settled, layout.rounding()))
}

/// How the values of a stored column come to be in the order of a wanted one.
#[derive(Debug, Clone)]
pub struct Conversion {
    layout: Layout,
    alignment: Option<Alignment>,
    shape: Option<Shape>,
    width: Width,
}

impl Conversion {
    /// `None` if a cast is all that the values need.
    pub fn new(stored: &Field, wanted: &Field) -> Result<Option<Self>> {
        if stored.metadata() == wanted.metadata() || !Layout::could_hold(stored.data_type()) {
            return Ok(None);
        }
        let (layout, target) =
            (Layout::new(stored, Hints::default())?, Layout::new(wanted, Hints::default())?);
        let axes = target.axes()?;
        let alignment =
            layout.axes()?.zip(axes.as_ref()).map(|(own, axes)| own.alignment(axes)).transpose()?.flatten();
        let (shape, width) = (axes.map(|axes| axes.shape().clone()), target.width());
        Ok((alignment.is_some() || layout.leans_on_tag()).then_some(Self { layout, alignment, shape, width }))
    }

    /// The values in the wanted order.
    pub fn apply(&self, array: &ArrayRef) -> Result<ArrayRef> {
        let mut tensors = self.layout.read(array)?;
        for (run, alignment) in tensors.runs.iter_mut().zip(self.alignment.iter().cycle()) {
            run.samples = alignment.samples(&run.samples)?;
        }
        tensor::array(&tensors, array.len(), self.shape.as_ref(), self.width)
    }
}
