//! The flags that all commands share: where the center is, who calls it, and how to print the result.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result};
use deltafan_client::publisher::Publisher;
use deltafan_core::{quotable, token};
use deltafan_server::settings::parse_duration;
use serde::Serialize;

use crate::failure::WrongUsage;
use crate::terminal::{print, print_json};

/// No token is nearly this long. The limit keeps a wrong path, such as that of a device, from being read for ever.
const MAX_TOKEN_FILE_BYTES: u64 = 1 << 20;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Global options")]
pub(crate) struct Context {
    /// Call the center at this address. Give several, with commas between them, to fail over.
    #[arg(long, global = true, env = "DELTAFAN_URL", value_delimiter = ',')]
    #[arg(default_value = "http://127.0.0.1:7400")]
    url: Vec<String>,

    /// Read the token from this file. Without it, DELTAFAN_TOKEN is used, or else DELTAFAN_TOKEN_FILE.
    #[arg(long, global = true, value_name = "FILE")]
    token_file: Option<PathBuf>,

    /// Trust the certificates in this PEM file instead of the system's
    #[arg(long, global = true, value_name = "FILE", env = "DELTAFAN_CA_FILE")]
    ca_file: Option<PathBuf>,

    /// Go on trying for this long when no center replies.
    #[arg(long, global = true, value_name = "DURATION", env = "DELTAFAN_RETRY_FOR", default_value = "10s")]
    #[arg(value_parser = parse_duration)]
    retry_for: Duration,

    /// Print JSON, for programs
    #[arg(long, global = true)]
    pub(crate) json: bool,
}

impl Context {
    pub(crate) fn publisher(&self) -> Result<Publisher> {
        let urls = self.url.iter().map(|url| url.trim());
        let mut builder = Publisher::builder(urls, &self.token()?).retry_for(self.retry_for);
        if let Some(path) = &self.ca_file {
            builder = builder.ca_file(path);
        }
        Ok(builder.build().map_err(|error| WrongUsage(error.to_string()))?)
    }

    /// Prints `reply` as JSON if that was asked for, and otherwise what `for_people` makes of it.
    pub(crate) fn show<T: Serialize>(&self, reply: &T, for_people: impl FnOnce(&T) -> String) -> Result<()> {
        let printed = if self.json { print_json(reply) } else { print(for_people(reply)) };
        Ok(printed?)
    }

    /// Like [`Self::show`], for a command that has changed something. It ignores a failure to print, because
    /// the exit status for that would say that nothing has changed.
    pub(crate) fn show_after_change<T: Serialize>(&self, reply: &T, for_people: impl FnOnce(&T) -> String) {
        let _ = self.show(reply, for_people);
    }

    fn token(&self) -> Result<String> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        if let Some(path) = &self.token_file {
            read_token(path)
        } else if let Some(text) = variable("DELTAFAN_TOKEN") {
            Ok(token::from_file_text(&text.to_string_lossy())
                .context("cannot use DELTAFAN_TOKEN")?
                .to_owned())
        } else if let Some(path) = variable("DELTAFAN_TOKEN_FILE") {
            read_token(Path::new(&path))
        } else {
            let advice = "no token: give --token-file or set DELTAFAN_TOKEN. \
                A new center writes its first token to admin.token, in its data directory";
            Err(WrongUsage(advice.into()).into())
        }
    }
}

pub(crate) fn read_token(path: &Path) -> Result<String> {
    let read = || -> Result<String> {
        let mut text = String::new();
        File::open(path)?.take(MAX_TOKEN_FILE_BYTES).read_to_string(&mut text)?;
        Ok(token::from_file_text(&text)?.to_owned())
    };
    read().with_context(|| format!("cannot use the token file {}", quotable(&path.to_string_lossy())))
}
