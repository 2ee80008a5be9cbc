//! The mathematics against dense p × p algebra, optimality conditions and invariances.

mod dense;
mod flip_flop;
mod grams;
mod graphs;
mod messy;
mod models;
mod rank;
mod sparse;
mod sylvester;
