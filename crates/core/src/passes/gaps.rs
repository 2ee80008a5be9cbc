//! The samples that were dropped as incomplete.

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{Axes, Error, Message, Part, Result, Samples, message, wire};

/// How many samples were dropped, and for want of which cells.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Gaps {
    pub(crate) dropped: u64,
    /// How many of them lack each cell. It is empty unless that could explain an empty result.
    lacking: Vec<u64>,
    axes: Option<Axes>,
}

impl Gaps {
    /// Counts samples whose gaps are not known, or do not matter as there are complete ones.
    pub fn count(&mut self, samples: u64) {
        self.dropped = self.dropped.saturating_add(samples);
    }

    /// Counts samples, and the cells in which they have a NaN.
    pub fn record(&mut self, axes: &Axes, samples: &Samples) {
        let mut lacking = vec![0; axes.shape().cells()];
        for sample in samples.chunks(1) {
            lacking.iter_mut().zip(sample.to_f64()).for_each(|(count, x)| *count += u64::from(x.is_nan()));
        }
        self.merge(Self { dropped: samples.len() as u64, lacking, axes: Some(axes.clone()) });
    }

    /// Adds those of other rows.
    pub fn merge(&mut self, other: Self) {
        self.count(other.dropped);
        if self.axes.is_none() {
            (self.lacking, self.axes) = (other.lacking, other.axes);
        } else if self.axes == other.axes {
            self.lacking.iter_mut().zip(other.lacking).for_each(|(count, more)| *count += more);
        }
    }

    /// Forgets the cells, once there is a complete sample.
    pub fn forget_cells(&mut self) {
        (self.lacking, self.axes) = (Vec::new(), None);
    }

    /// The counts as bytes.
    pub fn encode(&self) -> Result<Vec<u8>> {
        wire::encode(self)
    }

    /// Reads what [`Self::encode`] wrote.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        wire::decode(bytes)
    }

    /// The bytes that this holds.
    pub fn bytes(&self) -> usize {
        size_of_val(&self.lacking[..])
    }

    /// The axes of the dropped samples, and why there is no result, given that there was no complete one.
    pub(crate) fn explain(&self) -> Option<(Axes, Error)> {
        let (axes, most) = (self.axes.clone()?, *self.lacking.iter().max()?);
        let cells = self.lacking.iter().positions(|&count| count == most).collect_vec();
        let mut message = Message::from(match self.dropped {
            1 => "the only sample was dropped as incomplete: ".into(),
            all => format!("all {all} samples were dropped as incomplete: "),
        });
        let who =
            if most == self.dropped { "every one lacks".into() } else { format!("{most} of them lack") };
        message.cause.push(format!("{who} ").into());
        let cure = if most == self.dropped {
            leave_out()
        } else {
            message!["use their other cells with ", Part::set("missing", "em")]
        };
        let message = message.and(name_cells(&axes, &cells)).or(cure);
        Some((axes, Error::NoEstimate(message)))
    }
}

/// "cells [Cz, 1], [Cz, 2] and 7 more".
pub(crate) fn name_cells(axes: &Axes, cells: &[usize]) -> Message {
    const SHOWN: usize = 5;
    let mut message = message![if cells.len() == 1 { "cell " } else { "cells " }];
    let shown = cells.iter().take(SHOWN).map(|&cell| axes.cell(cell));
    message.cause.extend(Itertools::intersperse(shown, Part::from(", ")));
    message.cause.extend((cells.len() > SHOWN).then(|| format!(" and {} more", cells.len() - SHOWN).into()));
    message
}

/// The cure for cells that no sample has.
pub(crate) fn leave_out() -> Message {
    message![
        "leave out their indices with ",
        Part::setting("omit"),
        ", or make one mode of a mask's with ",
        Part::setting("join")
    ]
}
