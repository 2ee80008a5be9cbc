//! Columns and files against what was put in them, and the page reader against the stock reader.

mod layouts;
mod pages;
mod stored;
