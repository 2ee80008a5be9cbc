//! The examples of the README, of `docs/` and of `examples/`, and the generated SQL reference.

use std::fs;
use std::path::Path;

use itertools::Itertools;

use crate::support::{Scratch, repository};

#[path = "../../examples/embed.rs"]
mod embed;

/// What the examples of the SQL reference assume.
const TABLES: &str = "CREATE VIEW trials AS SELECT * FROM 'examples/data/trials.parquet';\nCREATE TABLE fitted AS SELECT flip_flop(x) AS model FROM trials;";

#[test]
fn the_reference_is_that_of_the_functions() {
    let (aggregates, scalars) = (kronfusion::aggregate_functions(), kronfusion::scalar_functions());
    let entry = |name: &str, doc: &datafusion::logical_expr::Documentation| {
        format!(
            "\n### {name}\n\n`{}`\n\n{}\n\n```sql\n{};\n```\n",
            doc.syntax_example,
            doc.description,
            doc.sql_example.as_ref().unwrap()
        )
    };
    let generated = format!(
        "## Aggregate functions\n\nThe examples use these two tables.\n\n```sql\n{TABLES}\n```\n{}\n## Scalar functions\n{}",
        aggregates.iter().map(|function| entry(function.name(), function.documentation().unwrap())).join(""),
        scalars.iter().map(|function| entry(function.name(), function.documentation().unwrap())).join("")
    );
    let path = repository().join("docs/sql.md");
    let page = fs::read_to_string(&path).unwrap();
    let expected = format!("{}{generated}", &page[..page.find("## Aggregate functions").unwrap()]);
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return fs::write(path, expected).unwrap();
    }
    assert!(page == expected, "docs/sql.md is out of date; run this test with UPDATE_DOCS=1");
}

/// The contents of the code blocks in a language.
pub fn blocks<'a>(page: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    page.split("```")
        .skip(1)
        .step_by(2)
        .filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

#[test]
fn every_command_and_query_in_the_manual_runs() {
    let docs = fs::read_dir(repository().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    // These two make their inputs in Python, whose tests run them.
    let in_python = |path: &Path| path.ends_with("tutorial.md") || path.ends_with("recipes.md");
    let pages =
        docs.filter(|path| path.extension().is_some_and(|extension| extension == "md") && !in_python(path));
    let mut ran = 0;
    for path in pages.chain(["README.md", "examples/README.md"].map(|name| repository().join(name))) {
        let (page, scratch) = (fs::read_to_string(&path).unwrap().replace("\\\n", ""), Scratch::new());
        let lines = blocks(&page, "sh").flat_map(str::lines);
        for command in
            lines.filter_map(|line| line.strip_prefix("kronfusion ").or(line.strip_prefix("cargo run -- ")))
        {
            scratch.ok(command);
            ran += 1;
        }
        let statements = blocks(&page, "sql").join("\n");
        let outcome = scratch.run_words(&["sql", &statements]);
        assert_eq!(outcome.status, Some(0), "{}: {}", path.display(), outcome.stderr);
    }
    assert!(ran > 0, "no command was found");
}

#[test]
fn the_embedding_example_runs() {
    embed::main().unwrap();
}
