//! Checking, run by run, that repetition and definition levels describe whole tensors of one shape.
//!
//! Parquet stores levels in its RLE and bit-packing hybrid. Expanding them gives two numbers for every value,
//! which is most of what a general reader spends on a tensor.

use bytes::Bytes;

/// Calls `visit(level, count)` for the first `count` levels, in runs. `None` if they are malformed or it objects.
fn runs(
    mut data: &[u8],
    max_level: u8,
    mut count: usize,
    mut visit: impl FnMut(u8, usize) -> Option<()>,
) -> Option<()> {
    let bits = (u8::BITS - max_level.leading_zeros()) as usize;
    while count > 0 {
        let length = data.iter().take(5).position(|byte| byte & 0x80 == 0)? + 1;
        let header = data
            .split_off(..length)?
            .iter()
            .rev()
            .fold(0usize, |header, byte| header << 7 | usize::from(byte & 0x7f));
        if header & 1 == 0 {
            let run = (header >> 1).min(count);
            visit(*data.split_off_first()?, run).filter(|()| run > 0)?;
            count -= run;
            continue;
        }
        // Writers may leave out the padding of the last group of eight.
        let packed = (header >> 1).checked_mul(8)?.min(count);
        let bytes = data.split_off(..(packed * bits).div_ceil(8)).filter(|_| packed > 0)?;
        for (group, bytes) in bytes.chunks(bits).enumerate() {
            let word = bytes.iter().rev().fold(0u64, |word, &byte| word << 8 | u64::from(byte));
            for at in 0..(packed - 8 * group).min(8) {
                visit((word >> (at * bits)) as u8 & (u8::MAX >> (8 - bits)), 1)?;
            }
        }
        count -= packed;
    }
    Some(())
}

/// Where in a row the levels have got to.
#[derive(Debug, Clone, PartialEq, Eq)]
struct Position {
    /// The size of the lists at each depth, from when the first of them ends.
    sizes: Vec<Option<usize>>,
    /// The items so far in the open list at each depth. All zero before the first row.
    items: Vec<usize>,
}

impl Position {
    /// Ends the open lists at this depth and deeper.
    fn close(&mut self, depth: usize) -> Option<()> {
        for (size, items) in self.sizes[depth..].iter_mut().zip(&mut self.items[depth..]) {
            let items = std::mem::replace(items, 1);
            if items > 0 && *size.get_or_insert(items) != items {
                return None;
            }
        }
        Some(())
    }
}

/// The last page that was checked. Pages mostly hold the same number of whole rows, and so the same levels.
#[derive(Debug)]
struct Checked {
    levels: Bytes,
    count: usize,
    before: Position,
    after: Position,
    rows: usize,
}

/// Follows the levels of one column chunk of nested lists, page by page.
#[derive(Debug)]
pub struct Levels {
    max_definition: u8,
    position: Position,
    /// Rows that have begun, and whether the last has ended.
    rows: usize,
    ended: bool,
    last: Option<Checked>,
}

impl Levels {
    /// For lists with these sizes, where known, and a value that is present at `max_definition`. Neither may be empty.
    pub fn new(sizes: Vec<Option<usize>>, max_definition: u8) -> Self {
        Self {
            max_definition,
            position: Position { items: vec![0; sizes.len()], sizes },
            rows: 0,
            ended: false,
            last: None,
        }
    }

    /// Takes a page of `count` levels. `None` if it has a null, an empty list or a row of another shape.
    pub fn page(&mut self, repetition: &[u8], definition: &[u8], count: usize) -> Option<()> {
        runs(definition, self.max_definition, count, |level, _| {
            (level == self.max_definition).then_some(())
        })?;
        if let Some(last) = &self.last
            && (last.count, &last.before, &last.levels[..]) == (count, &self.position, repetition)
        {
            self.position.clone_from(&last.after);
            self.rows += last.rows;
            return Some(());
        }
        let (before, depth, mut rows) = (self.position.clone(), self.position.sizes.len(), 0);
        let position = &mut self.position;
        // Level r starts a new item of the list at depth r − 1, and level 0 a new row.
        runs(repetition, depth as u8, count, |level, run| {
            let level = usize::from(level);
            if level > depth || level > 0 && position.items[0] == 0 {
                return None;
            }
            // Past two in a row, the lists that end have one item each, and closing them again changes nothing.
            (0..if level < depth { run.min(2) } else { 0 }).try_for_each(|_| position.close(level))?;
            *level.checked_sub(1).map_or(&mut rows, |outer| &mut position.items[outer]) += run;
            Some(())
        })?;
        self.rows += rows;
        self.last = Some(Checked {
            levels: Bytes::copy_from_slice(repetition),
            count,
            before,
            after: self.position.clone(),
            rows,
        });
        Some(())
    }

    /// Ends the last row. `None` if it has another shape.
    pub fn end(&mut self) -> Option<()> {
        self.position.close(0).map(|()| self.ended = true)
    }

    /// The rows that are known to be whole.
    pub fn whole_rows(&self) -> usize {
        if self.ended { self.rows } else { self.rows.saturating_sub(1) }
    }

    /// The shape, once a row is whole.
    pub fn sizes(&self) -> Option<Vec<usize>> {
        self.position.sizes.iter().copied().collect()
    }
}
