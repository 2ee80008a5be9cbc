//! Leaving indices out of samples, and joining their modes.

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{Axes, Part, Result, Samples, Shape, bail, ensure, grid};

/// Some cells of a sample, as a tensor of its own.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Selection {
    /// The axes of the result.
    pub axes: Axes,
    from: Vec<usize>,
    /// For each mode of the result, how far each of its indices is into a sample.
    offsets: Vec<Vec<usize>>,
}

impl Axes {
    /// The mode with this name, or with this number where the first has the number `first`.
    pub fn find_mode(&self, name: &str, first: usize) -> Result<usize> {
        let (names, order) = (self.names().unwrap_or_default(), self.shape().order());
        let named = || {
            names
                .iter()
                .position(|own| own == name)
                .or(names.iter().position(|own| own.eq_ignore_ascii_case(name)))
        };
        let Some(mode) = named().or(numbered(name, first, order)) else {
            let known = if names.is_empty() { String::new() } else { format!("{}, or ", names.join(", ")) };
            bail!(
                Option,
                [format!("there is no mode '{name}'");
                    format!("the modes are {known}{first} to {}", first + order - 1)]
            );
        };
        Ok(mode)
    }

    /// The indices of a mode that have this label, or else the one with this number. Labels that are numbers leave no doubt.
    pub fn find_indices(&self, mode: usize, label: &str, first: usize) -> Result<Vec<usize>> {
        const SHOWN: usize = 8;
        let (labels, size, number) = (
            self.own_labels(mode).unwrap_or_default(),
            self.shape().sizes()[mode],
            label.parse::<f64>().ok(),
        );
        let mut found = labels
            .iter()
            .positions(|own| own == label || number.is_some() && own.parse().ok() == number)
            .collect_vec();
        if found.is_empty() && !labels.iter().any(|own| own.parse::<f64>().is_ok()) {
            found.extend(numbered(label, first, size));
        }
        let known = match labels.len() {
            0 => format!("{first} to {}", first + size - 1),
            1..=SHOWN => labels.join(", "),
            _ => format!("{}, … {}", labels[..SHOWN].join(", "), labels[size - 1]),
        };
        ensure!(!found.is_empty(), Option, [self.mode(mode), format!(" has no index '{label}'"); format!("its indices are {known}")]);
        Ok(found)
    }
}

fn numbered(text: &str, first: usize, count: usize) -> Option<usize> {
    text.parse::<usize>().ok()?.checked_sub(first).filter(|&at| at < count)
}

impl Selection {
    /// All the cells.
    pub fn of(axes: &Axes) -> Self {
        let shape = axes.shape();
        let offsets = shape
            .sizes()
            .iter()
            .enumerate()
            .map(|(mode, &d)| (0..d).map(|i| i * shape.stride(mode)).collect());
        Self { axes: axes.clone(), from: shape.sizes().to_vec(), offsets: offsets.collect() }
    }

    fn labels(&self, mode: usize) -> Vec<String> {
        (0..self.offsets[mode].len()).map(|index| self.axes.label(mode, index)).collect()
    }

    fn with(self, names: Option<Vec<String>>, modes: Vec<(Vec<String>, Vec<usize>)>) -> Result<Self> {
        let (labels, offsets): (Vec<_>, Vec<_>) = modes.into_iter().unzip();
        let axes = Axes::from(Shape::new(offsets.iter().map(Vec::len))?).with_names(names.map(Into::into))?;
        Ok(Self { axes: axes.with_labels(Some(labels.into()))?, offsets, from: self.from })
    }

    /// Only those indices of a mode that are `kept`. They keep their labels, or the numbers that they had.
    pub fn retain(self, mode: usize, kept: impl Fn(usize) -> bool) -> Result<Self> {
        let own = |k: usize| {
            let indices = self.labels(k).into_iter().zip(self.offsets[k].clone()).enumerate();
            indices.filter(|&(index, _)| k != mode || kept(index)).map(|(_, index)| index).unzip()
        };
        let modes: Vec<(Vec<_>, _)> = (0..self.offsets.len()).map(own).collect();
        ensure!(!modes[mode].0.is_empty(), Option, ["no index of ", self.axes.mode(mode), " is left"]);
        let names = self.axes.names().map(<[_]>::to_vec);
        self.with(names, modes)
    }

    /// One mode for several, in the place of the earliest, which is also returned. Its labels are theirs with commas between.
    pub fn join(self, modes: &[usize]) -> Result<(Self, usize)> {
        let Some(&place) = modes.iter().min().filter(|_| modes.iter().all_unique()) else {
            bail!(Option, [Part::setting("join"), " names a mode twice"]);
        };
        let labels = modes
            .iter()
            .map(|&mode| self.labels(mode))
            .multi_cartesian_product()
            .map(|parts| parts.join(","));
        let offsets =
            grid::outer(&modes.iter().map(|&mode| self.offsets[mode].clone()).collect_vec(), 0, |a, b| a + b);
        let (joined, left) = (
            (labels.collect_vec(), offsets),
            (0..self.offsets.len()).filter(|k| *k == place || !modes.contains(k)),
        );
        let name = |names: &[String], k: usize| {
            if k == place { modes.iter().map(|&mode| &names[mode]).join("_") } else { names[k].clone() }
        };
        let names = self.axes.names().map(|names| left.clone().map(|k| name(names, k)).collect());
        let own = left
            .map(|k| if k == place { joined.clone() } else { (self.labels(k), self.offsets[k].clone()) })
            .collect();
        Ok((self.with(names, own)?, place))
    }

    /// The chosen cells of some samples.
    pub fn apply(&self, samples: &Samples) -> Result<Samples> {
        Shape::new(self.from.iter().copied())?.expect(samples.shape())?;
        let positions = grid::outer(&self.offsets, 0, |a, b| a + b);
        ensure!(
            positions.iter().all(|&at| at < samples.shape().cells()),
            Input,
            "a selection does not fit its samples"
        );
        samples.gathered(self.axes.shape().clone(), &positions)
    }
}
