//! Values as bytes, for other stages of the same query. This is no stored format.

use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Error, Matrix, Result};

pub(crate) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    let size = postcard::serialize_with_flavor(value, postcard::ser_flavors::Size::default());
    size.and_then(|size| postcard::to_extend(value, Vec::with_capacity(size))).map_err(malformed)
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(malformed)
}

fn malformed(error: postcard::Error) -> Error {
    Error::Input(format!("a partial result is malformed ({error})").into())
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Floats(#[serde(with = "floats")] pub Vec<f64>);

#[derive(Deserialize)]
pub(crate) struct Matrices(#[serde(with = "matrices")] pub Vec<Matrix>);

/// Is read back as [`Matrices`].
pub(crate) struct Borrowed<'a>(pub Vec<&'a Matrix>);

impl Serialize for Borrowed<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        matrices::serialize(self.0.iter().copied(), serializer)
    }
}

/// Numbers as one run of bytes, which is copied whole.
pub(crate) mod floats {
    use super::*;

    pub fn serialize<S: Serializer>(values: &[f64], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(bytemuck::cast_slice(values))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<f64>, D::Error> {
        <&[u8]>::deserialize(deserializer).map(bytemuck::pod_collect_to_vec)
    }
}

/// Matrices, a column at a time.
pub(crate) mod matrices {
    use super::*;

    #[derive(Serialize)]
    struct Column<'a>(#[serde(with = "floats")] &'a [f64]);

    pub fn serialize<'a, S: Serializer>(
        matrices: impl IntoIterator<Item = &'a Matrix>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        let columns =
            |matrix: &'a Matrix| (0..matrix.ncols()).map(|j| Column(matrix.col_as_slice(j))).collect();
        matrices.into_iter().map(columns).collect::<Vec<Vec<_>>>().serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Matrix>, D::Error> {
        let matrix = |columns: Vec<&[u8]>| {
            let bytes = columns.first().map_or(0, |column| column.len());
            if !bytes.is_multiple_of(size_of::<f64>()) || columns.iter().any(|column| column.len() != bytes) {
                return Err(D::Error::custom("a matrix is ragged"));
            }
            let mut matrix = Matrix::zeros(bytes / size_of::<f64>(), columns.len());
            for (j, column) in columns.into_iter().enumerate() {
                bytemuck::cast_slice_mut(matrix.col_as_slice_mut(j)).copy_from_slice(column);
            }
            Ok(matrix)
        };
        Vec::<Vec<&[u8]>>::deserialize(deserializer)?.into_iter().map(matrix).collect()
    }
}

/// A model, as [`Model::encode`](crate::Model::encode) writes it.
pub(crate) mod model {
    use std::sync::Arc;

    use super::*;
    use crate::Model;

    pub fn serialize<S: Serializer>(model: &Model, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&model.encode().map_err(serde::ser::Error::custom)?)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Arc<Model>, D::Error> {
        Model::decode(<&[u8]>::deserialize(deserializer)?).map(Arc::new).map_err(D::Error::custom)
    }
}

/// Bytes as they are.
pub(crate) mod bytes {
    use ::bytes::Bytes;

    use super::*;

    pub fn serialize<S: Serializer>(bytes: &Bytes, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(bytes)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Bytes, D::Error> {
        <&[u8]>::deserialize(deserializer).map(Bytes::copy_from_slice)
    }
}
