//! End-to-end tests: SQL files, the command line, object stores, embedding, and the manual's examples.

mod batch;
mod cluster;
mod command_line;
mod embedding;
mod faults;
mod inference;
mod inputs;
mod layouts;
mod manual;
mod messy;
mod servers;
mod sql;
mod stores;
mod support;
