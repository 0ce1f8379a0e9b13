//! The name by which the center knows this relay.

use deltafan_core::RelayName;
use deltafan_server::files::{self, FileError};

use crate::config::Config;

const NAME_FILE: &str = "name";
/// A longer prefix is cut, so that the random digits still fit into a name.
const MAX_PREFIX_CHARS: usize = 180;

/// The name that `--name` gives. Without that flag, the relay makes one up and keeps it in the data directory, so that
/// the center knows the relay again after a restart.
pub(crate) fn own_name(config: &Config) -> Result<RelayName, FileError> {
    if let Some(name) = &config.name {
        return Ok(name.clone());
    }
    let path = config.data.join(NAME_FILE);
    if files::exists(&path)? {
        if let Ok(name) = String::from_utf8_lossy(&files::read(&path)?).trim().parse() {
            return Ok(name);
        }
        tracing::warn!(path = %path.display(), "the relay's name is damaged; taking a new one");
    }
    let prefix = config.name_prefix.as_ref().map_or(config.region.as_str(), RelayName::as_str);
    let name = format!("{prefix:.MAX_PREFIX_CHARS$}-{:08x}", fastrand::u32(..));
    files::write_atomically(&path, format!("{name}\n").as_bytes())?;
    Ok(name.parse().expect("a name and hex digits make a name"))
}
