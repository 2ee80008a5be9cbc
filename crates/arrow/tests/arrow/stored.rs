use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, StructArray};
use kronfusion_arrow::stored::{Column, Stored};
use kronfusion_core::*;

fn grams(centring: Option<Centring>) -> Grams {
    let axes = Axes::from(Shape::new([2, 3]).unwrap())
        .with_names(Some(["row".into(), "column".into()].into()))
        .unwrap();
    let model = Graph::Chain.model(Kind::Sum, axes.clone(), 0).unwrap();
    let mut accumulator = GramAccumulator::new(axes, centring).unwrap();
    accumulator
        .push(&Samples::new(model.shape().clone(), model.sample(&Vec::from_iter(0..50)).unwrap()).unwrap())
        .unwrap();
    accumulator.finish().unwrap().unwrap()
}

fn with_member(array: &ArrayRef, name: &str, member: ArrayRef) -> ArrayRef {
    let (fields, mut columns, valid) = array.as_struct().clone().into_parts();
    columns[fields.find(name).unwrap().0] = member;
    Arc::new(StructArray::new(fields, columns, valid))
}

fn assert_round_trip<T: Stored>(value: T) {
    let array = T::to_array(&[None, Some(value)]);
    let rows = [0, 1].map(|row| T::from_row(&array, row).unwrap());
    assert_eq!(&T::to_array(&rows), &array);
}

#[test]
fn every_field_survives_a_round_trip() {
    [None, Some(Centring::Grand), Some(Centring::Zero), Some(Centring::Modes(vec![1]))]
        .into_iter()
        .map(grams)
        .for_each(assert_round_trip);
    let fit = teralasso(&grams(None), &Options::default(), &Job::default()).unwrap();
    assert!(!fit.path.is_empty());
    assert_round_trip(Fit { model: Err("a problem".into()), ..fit.clone() });
    assert_round_trip(fit);
}

#[test]
fn newer_versions_and_contradictions_are_refused() {
    let statistics = Grams::to_array(&[Some(grams(None))]);
    let cases = [
        ("version", i64::array(vec![Some(2)]), "version 2 cannot be read"),
        ("n", i64::array(vec![Some(-4)]), "n is -4"),
        ("n", i64::array(vec![Some(0)]), "n is 0"),
        ("shape", Vec::array(vec![Some(vec![3i64, 2])]), "gram does not fit shape 3x2"),
        ("mean", Vec::array(vec![Some(vec![0.0; 5])]), "mean has 5 values"),
        ("mean", Vec::array(vec![Some(vec![f64::NAN; 6])]), "NaN"),
        ("gram", Vec::array(vec![Some(vec![vec![1.0, 0.5, 0.0, 1.0], vec![1.0; 9]])]), "not symmetric"),
        ("gram", Vec::array(vec![Some(vec![vec![1.0; 4], vec![2.0; 9]])]), "not of the same samples"),
    ];
    for (name, member, cause) in cases {
        let error = Grams::from_row(&with_member(&statistics, name, member), 0).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
    let model =
        Fit::to_array(&[Some(teralasso(&grams(None), &Options::default(), &Job::default()).unwrap())]);
    let cases = [
        ("version", i64::array(vec![Some(3)]), "upgrade kronfusion"),
        ("kind", String::array(vec![Some("ratio".into())]), "'product', 'sum' or 'sylvester'"),
        ("precision", Vec::array(vec![Some(vec![vec![1.0; 4]])]), "precision does not fit"),
    ];
    for (name, member, cause) in cases {
        let error = Fit::from_row(&with_member(&model, name, member), 0).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}
