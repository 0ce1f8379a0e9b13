//! A setting is defined once, and can be given in three ways: as a flag, as an environment variable, or as a key
//! in the TOML file named by `--config`. That is also their order of precedence.
//!
//! `--redeliver-after` is `DELTAFAN_REDELIVER_AFTER` and `redeliver-after` (or `redeliver_after`).
//! A flag that can be repeated is a comma-separated list in the environment, and an array in the file.
//! Variables and keys are turned into flags before clap sees them, so all three are checked alike.

mod discretion;
mod file;
mod units;

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use clap::builder::Resettable;
use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, Command, Parser};

pub use discretion::parse_discreetly;
use discretion::without_credentials;
pub use units::{parse_duration, parse_positive_duration, parse_size};

const CONFIG_FLAG: &str = "config";
const PRECEDENCE_HELP: &str = "Every flag can also be set by its environment variable, or in the --config file \
    under its own name (`log-json = true`).\nA flag beats the environment, which beats the file.";

/// Loads the process's settings. The process exits here after `--help`, and with status 2 if they are wrong.
pub fn load<C: Parser>() -> C {
    load_from(std::env::args_os(), |name| std::env::var_os(name))
        .unwrap_or_else(|error| without_credentials(error).exit())
}

/// The settings from these arguments, the first of which names the program, and this environment.
pub fn load_from<C: Parser>(
    arguments: impl IntoIterator<Item = impl Into<OsString>>,
    environment: impl Fn(&str) -> Option<OsString>,
) -> Result<C, clap::Error> {
    let mut arguments: Vec<OsString> = arguments.into_iter().map(Into::into).collect();
    let mut command = command_of::<C>();
    let lenient = without_requirements(command.clone());
    let Ok(given) = lenient.clone().try_get_matches_from(&arguments) else {
        // This is wrong usage or a call for help. The real command gives a better text for both.
        return C::from_arg_matches(&command.try_get_matches_from(arguments)?);
    };
    let environment = |variable: String| environment(&variable).filter(|value| !value.is_empty());
    let path = given
        .get_one::<PathBuf>(CONFIG_FLAG)
        .cloned()
        .or_else(|| environment(variable_name(CONFIG_FLAG)).map(Into::into));
    let mut in_file = path.map(|path| file::read(&path, &command)).transpose()?.unwrap_or_default();

    for (flag, arg) in flags(&command) {
        let from_file = in_file.remove(flag);
        // The file's value is checked even if it is overridden. Otherwise a mistake in it would show only once the
        // override is gone.
        let from_file = from_file.map(|setting| setting.into_arguments(flag, arg, &lenient)).transpose()?;
        if given.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine) {
            continue;
        }
        arguments.extend(match environment(variable_of(flag, arg)) {
            Some(value) => Setting::from_variable(flag, arg, &value).into_arguments(flag, arg, &lenient)?,
            None => from_file.unwrap_or_default(),
        });
    }
    C::from_arg_matches(&command.try_get_matches_from_mut(arguments)?)
}

/// Values given for one flag by other means than the command line.
struct Setting {
    /// Where they are from, for error messages.
    origin: String,
    values: Vec<OsString>,
}

impl Setting {
    fn from_variable(flag: &str, arg: &Arg, value: &OsStr) -> Self {
        let values = match value.to_str() {
            Some(list) if is_list(arg) => {
                list.split(',').map(str::trim).filter(|item| !item.is_empty()).map(Into::into).collect()
            }
            Some(text) => vec![text.trim().into()],
            None => vec![value.into()],
        };
        Self { origin: variable_of(flag, arg), values }
    }

    /// Checks the values, and returns the command-line arguments that mean the same.
    fn into_arguments(self, flag: &str, arg: &Arg, lenient: &Command) -> Result<Vec<OsString>, clap::Error> {
        let origin = &self.origin;
        if self.values.len() != 1 && !is_list(arg) {
            return Err(usage_error(format!("{origin} takes one value, not a list")));
        }
        if !arg.get_action().takes_values() {
            return match self.values[0].to_ascii_lowercase().to_str() {
                Some("true" | "yes" | "on" | "1") => Ok(vec![format!("--{flag}").into()]),
                Some("false" | "no" | "off" | "0") => Ok(Vec::new()),
                _ => Err(usage_error(format!("{origin} must be true or false, not {:?}", self.values[0]))),
            };
        }
        let with_flag = |value| [OsStr::new(&format!("--{flag}=")), value].join(OsStr::new(""));
        let arguments: Vec<OsString> = self.values.iter().map(|value| with_flag(value)).collect();
        match lenient.clone().no_binary_name(true).try_get_matches_from(&arguments) {
            Ok(_) => Ok(arguments),
            Err(error) => {
                let text = without_credentials(error).to_string();
                let cause = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
                Err(usage_error(format!("{origin}: {cause}")))
            }
        }
    }
}

/// A server's whole command line as `--help` shows it: with `--config`, and with each flag's variable.
pub fn command_of<C: Parser>() -> Command {
    let config = Arg::new(CONFIG_FLAG)
        .long(CONFIG_FLAG)
        .value_name("FILE")
        .value_parser(clap::value_parser!(PathBuf))
        .help("Read settings from this TOML file, which cannot name another")
        // Without this, the flag would fall under whichever heading the server used last.
        .help_heading(None);
    C::command().arg(config).after_help(PRECEDENCE_HELP).mut_args(mention_variable)
}

fn mention_variable(arg: Arg) -> Arg {
    let Some(variable) = arg.get_long().map(|flag| variable_of(flag, &arg)) else { return arg };
    let mention = |help: &clap::builder::StyledStr| format!("{help} [env: {variable}]");
    let help = arg.get_help().map(mention);
    let long_help = arg.get_long_help().map(mention);
    arg.help(Resettable::from(help.map(Into::into))).long_help(Resettable::from(long_help.map(Into::into)))
}

/// The command as it applies to one source alone, which need not be complete.
fn without_requirements(command: Command) -> Command {
    command.mut_args(|arg| arg.required(false).requires(Resettable::Reset))
}

/// Every setting that the environment and the file can give, by its flag.
fn flags(command: &Command) -> impl Iterator<Item = (&str, &Arg)> {
    command
        .get_arguments()
        .filter_map(|arg| Some((arg.get_long()?, arg)))
        .filter(|(flag, _)| *flag != CONFIG_FLAG)
}

fn is_list(arg: &Arg) -> bool {
    matches!(arg.get_action(), ArgAction::Append)
}

/// The flag's variable. That follows from the flag's name, unless the flag has a variable's name as its id.
fn variable_of(flag: &str, arg: &Arg) -> String {
    let id = arg.get_id().as_str();
    if id.starts_with("DELTAFAN_") { id.to_owned() } else { variable_name(flag) }
}

fn variable_name(flag: &str) -> String {
    format!("DELTAFAN_{}", flag.replace('-', "_").to_ascii_uppercase())
}

fn usage_error(message: String) -> clap::Error {
    clap::Error::raw(ErrorKind::InvalidValue, message + "\n")
}
