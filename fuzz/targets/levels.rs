//! Pages of repetition and definition levels. Whole rows must account for exactly the levels that were given.
#![no_main]

use kronfusion_arrow::pages::Levels;

libfuzzer_sys::fuzz_target!(|input: (Vec<Option<u8>>, u8, Vec<(Vec<u8>, Vec<u8>, u32)>)| {
    let (sizes, max_definition, pages) = input;
    if !(1..=32).contains(&sizes.len()) || max_definition == 0 {
        return;
    }
    let mut levels = Levels::new(sizes.iter().map(|size| size.map(usize::from)).collect(), max_definition);
    let accepted = pages
        .iter()
        .try_for_each(|(repetition, definition, count)| levels.page(repetition, definition, *count as usize));
    if accepted.and_then(|()| levels.end()).is_some() && levels.whole_rows() > 0 {
        let given: usize = pages.iter().map(|&(.., count)| count as usize).sum();
        assert_eq!(levels.whole_rows() * levels.sizes().unwrap().iter().product::<usize>(), given);
    }
});
