//! The flags that follow from core's tables of estimators and options.

use std::marker::PhantomData;

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use itertools::Itertools;
use kronfusion::Method;
use kronfusion::frontend::hyphenated;
use kronfusion_core::OptionSpec;
use serde_json::{Map, Number, Value};

use crate::arguments::MORE;

/// The options that every command that reads samples has a flag of its own for.
const OF_THE_INPUT: [&str; 3] = ["missing", "missing_value", "labels"];
/// Those that `--help` shows.
const COMMON: [&str; 4] = ["shrinkage", "tails", "transform", "edges"];

pub fn method_parser() -> impl TypedValueParser<Value = Method> {
    let value = |method: Method| {
        PossibleValue::new(hyphenated(method.name())).alias(method.name()).help(method.estimator().summary)
    };
    PossibleValuesParser::new(Method::fitting().map(value))
        .try_map(|name| Method::named(&name.replace('-', "_")).ok_or("there is no such method"))
}

/// The estimators that a command can run.
pub trait Runs {
    fn methods() -> Vec<Method>;
}

/// The options that were given, of those that the estimators of a command have.
#[derive(Debug)]
pub struct OptionFlags<Command>(pub Map<String, Value>, PhantomData<Command>);

impl<C: Runs> OptionFlags<C> {
    fn options() -> impl Iterator<Item = &'static OptionSpec> {
        let all = C::methods().into_iter().flat_map(|method| method.estimator().options).copied();
        all.unique_by(|option| option.name).filter(|option| !OF_THE_INPUT.contains(&option.name))
    }

    fn flag(option: &OptionSpec) -> Arg {
        let (with, without): (Vec<_>, _) =
            C::methods().into_iter().partition(|method| method.options().contains(&option.name));
        let mut help = option.help.to_owned();
        if !without.is_empty() {
            help += &format!(" [for {}]", with.iter().map(|method| hyphenated(method.name())).join(", "));
        }
        if !option.default.is_empty() {
            help += &format!(" [default: {}]", option.default);
        }
        let flag = Arg::new(option.name).long(hyphenated(option.name)).value_name(option.value).help(help);
        let heading = Some(MORE).filter(|_| !COMMON.contains(&option.name));
        flag.help_heading(heading).action(ArgAction::Append).value_delimiter(',').allow_negative_numbers(true)
    }
}

/// A number, or else text. JSON has no NaN or infinity, and as text they fail the check of their option.
fn value(text: &str) -> Value {
    let number = text.trim().parse::<i64>().map(Number::from).ok();
    number.or_else(|| Number::from_f64(text.trim().parse().ok()?)).map_or_else(|| text.into(), Value::Number)
}

impl<C: Runs> FromArgMatches for OptionFlags<C> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |option: &OptionSpec| {
            let values = matches.get_many::<String>(option.name)?.map(|text| value(text));
            Some((option.name.into(), values.exactly_one().unwrap_or_else(Value::from_iter)))
        };
        Ok(Self(Self::options().filter_map(given).collect(), PhantomData))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| self.0.extend(given.0))
    }
}

impl<C: Runs> Args for OptionFlags<C> {
    fn augment_args(command: Command) -> Command {
        command.args(Self::options().map(Self::flag))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}
