//! Rust values to and from the members of a struct array.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryViewArray, BooleanArray, Float64Array, Int64Array, LargeListArray,
    StringArray, StructArray, make_view,
};
use arrow::buffer::{Buffer, NullBuffer, OffsetBuffer};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, Float64Type, Int64Type};
use bytes::Bytes;
use itertools::Itertools;

use super::Stored;
use crate::layout::Lists;
use crate::numbers::share;
use crate::{Error, Result};

/// A type that an Arrow column can hold.
pub trait Column: Sized {
    /// The array of these rows.
    fn array(rows: Vec<Option<Self>>) -> ArrayRef;

    /// The array of the items of these lists.
    fn items(lists: Vec<Vec<Self>>) -> ArrayRef {
        Self::array(lists.into_iter().flatten().map(Some).collect())
    }

    /// The values of an array without nulls, or `None` if it holds something else.
    fn values(array: &ArrayRef) -> Option<Vec<Self>>;
}

fn exactly(array: &ArrayRef, data_type: &DataType) -> Option<ArrayRef> {
    let array =
        cast_with_options(array, data_type, &CastOptions { safe: false, ..CastOptions::default() }).ok()?;
    (array.null_count() == 0).then_some(array)
}

impl Column for f64 {
    fn array(rows: Vec<Option<Self>>) -> ArrayRef {
        Arc::new(Float64Array::from(rows))
    }

    fn items(mut lists: Vec<Vec<Self>>) -> ArrayRef {
        Arc::new(Float64Array::from(if lists.len() == 1 { lists.remove(0) } else { lists.concat() }))
    }

    fn values(array: &ArrayRef) -> Option<Vec<Self>> {
        Some(exactly(array, &DataType::Float64)?.as_primitive::<Float64Type>().values().to_vec())
    }
}

impl Column for i64 {
    fn array(rows: Vec<Option<Self>>) -> ArrayRef {
        Arc::new(Int64Array::from(rows))
    }

    fn values(array: &ArrayRef) -> Option<Vec<Self>> {
        Some(exactly(array, &DataType::Int64)?.as_primitive::<Int64Type>().values().to_vec())
    }
}

impl Column for bool {
    fn array(rows: Vec<Option<Self>>) -> ArrayRef {
        Arc::new(BooleanArray::from(rows))
    }

    fn values(array: &ArrayRef) -> Option<Vec<Self>> {
        Some(exactly(array, &DataType::Boolean)?.as_boolean().values().iter().collect())
    }
}

impl Column for String {
    fn array(rows: Vec<Option<Self>>) -> ArrayRef {
        Arc::new(StringArray::from(rows))
    }

    fn values(array: &ArrayRef) -> Option<Vec<Self>> {
        Some(exactly(array, &DataType::Utf8)?.as_string::<i32>().iter().flatten().map(Self::from).collect())
    }
}

/// Byte strings of under 4 GB, as views. Large ones are shared, so neither side nor any operator copies them.
impl Column for Bytes {
    fn array(rows: Vec<Option<Self>>) -> ArrayRef {
        const SHARED: usize = 1 << 16;
        let (mut buffers, mut small, mut views) = (Vec::new(), Vec::new(), Vec::new());
        for bytes in rows.iter().map(|bytes| bytes.clone().unwrap_or_default()) {
            if !small.is_empty() && (bytes.len() >= SHARED || small.len() > 1 << 24) {
                buffers.push(Buffer::from_vec(std::mem::take(&mut small)));
            }
            views.push(make_view(&bytes, buffers.len() as u32, small.len() as u32));
            if bytes.len() >= SHARED { buffers.push(bytes.into()) } else { small.extend_from_slice(&bytes) }
        }
        buffers.push(Buffer::from_vec(small));
        Arc::new(BinaryViewArray::new(
            views.into(),
            buffers,
            Some(rows.iter().map(Option::is_some).collect()),
        ))
    }

    fn values(array: &ArrayRef) -> Option<Vec<Self>> {
        let array = array.as_binary_view_opt()?;
        let bytes = |(view, bytes): (&u128, Option<&[u8]>)| match arrow::array::ByteView::from(*view) {
            view if view.length <= 12 => bytes.map(Self::copy_from_slice),
            view => Some(share(
                array.data_buffers()[view.buffer_index as usize]
                    .slice_with_length(view.offset as usize, bytes?.len()),
            )),
        };
        array.views().iter().zip(array).map(bytes).collect()
    }
}

impl<T: Column> Column for Vec<T> {
    fn array(rows: Vec<Option<Self>>) -> ArrayRef {
        let valid: NullBuffer = rows.iter().map(Option::is_some).collect();
        let offsets = OffsetBuffer::from_lengths(rows.iter().map(|row| row.as_ref().map_or(0, Vec::len)));
        let items = T::items(rows.into_iter().flatten().collect());
        let item = Arc::new(Field::new_list_field(items.data_type().clone(), true));
        Arc::new(LargeListArray::new(item, offsets, items, Some(valid)))
    }

    fn values(array: &ArrayRef) -> Option<Vec<Self>> {
        let lists = Lists::of(array).filter(|_| array.null_count() == 0)?;
        let list = |row: usize| {
            let items = lists.items(row..row + 1);
            T::values(&lists.values.slice(items.start, items.len()))
        };
        (0..array.len()).map(list).collect()
    }
}

/// Builds a struct array from rows, one member at a time.
pub struct Members<'a, T> {
    rows: &'a [Option<&'a T>],
    fields: Vec<Field>,
    columns: Vec<ArrayRef>,
}

impl<'a, T> Members<'a, T> {
    /// No members yet. Rows that are `None` are null.
    pub fn new(rows: &'a [Option<&'a T>]) -> Self {
        Self { rows, fields: Vec::new(), columns: Vec::new() }
    }

    /// Adds a member with a value from each row.
    pub fn add<C: Column>(self, name: &str, value: impl Fn(&T) -> Option<C>) -> Self {
        let column = C::array(self.rows.iter().map(|row| row.and_then(&value)).collect());
        self.add_array(name, column)
    }

    /// Adds a member that is a list of structs.
    pub(super) fn add_list<U>(
        self,
        name: &str,
        items: impl Fn(&T) -> &[U],
        members: impl Fn(Members<'_, U>) -> Members<'_, U>,
    ) -> Self {
        let lists = self.rows.iter().map(|row| row.map(&items)).collect_vec();
        self.add_array(name, Members::list(&lists, members))
    }

    /// The array of lists of structs with these members.
    pub fn list(lists: &[Option<&[T]>], members: impl Fn(Members<'_, T>) -> Members<'_, T>) -> ArrayRef {
        let rows = lists.iter().flatten().copied().flatten().map(Some).collect_vec();
        let items = members(Members::new(&rows)).finish();
        let offsets = OffsetBuffer::from_lengths(lists.iter().map(|list| list.map_or(0, <[T]>::len)));
        let item = Arc::new(Field::new_list_field(items.data_type().clone(), true));
        Arc::new(LargeListArray::new(
            item,
            offsets,
            Arc::new(items),
            Some(lists.iter().map(Option::is_some).collect()),
        ))
    }

    /// Adds a member that is the stored form of the whole row.
    pub fn add_whole(self, name: &str) -> Self
    where
        T: Stored,
    {
        let column = T::write(Members::new(self.rows)).finish();
        self.add_array(name, Arc::new(column))
    }

    pub(super) fn add_array(mut self, name: &str, column: ArrayRef) -> Self {
        self.fields.push(Field::new(name, column.data_type().clone(), true));
        self.columns.push(column);
        self
    }

    pub(super) fn finish(self) -> StructArray {
        StructArray::new(
            self.fields.into(),
            self.columns,
            Some(self.rows.iter().map(Option::is_some).collect()),
        )
    }
}

/// One row of a struct array.
pub struct Record<'a> {
    members: Option<&'a StructArray>,
    row: usize,
}

impl<'a> Record<'a> {
    /// A row of an array. If that is no struct, the row has no members.
    pub fn new(array: &'a ArrayRef, row: usize) -> Self {
        Self { members: array.as_struct_opt(), row }
    }

    fn member(&self, name: &str) -> Option<&'a ArrayRef> {
        self.members?
            .column_by_name(name)
            .filter(|member| !member.data_type().is_null() && member.is_valid(self.row))
    }

    /// A member, unless it is absent or null.
    pub fn optional<C: Column>(&self, name: &str) -> Result<Option<C>> {
        let read = |member: &ArrayRef| {
            let value = C::values(&member.slice(self.row, 1)).and_then(|mut values| values.pop());
            value.ok_or_else(|| Error::input(format!("{name} has a null in it, or the wrong type")))
        };
        self.member(name).map(read).transpose()
    }

    pub(super) fn required<C: Column>(&self, name: &str) -> Result<C> {
        self.optional(name)?.ok_or_else(|| Error::input(format!("{name} is missing")))
    }

    /// The items of a member that is a list of structs.
    pub(super) fn records(&self, name: &str) -> Vec<Self> {
        let Some(lists) = self.member(name).and_then(|member| Lists::of(member)) else { return Vec::new() };
        lists.items(self.row..self.row + 1).map(|row| Self::new(lists.values, row)).collect()
    }
}
