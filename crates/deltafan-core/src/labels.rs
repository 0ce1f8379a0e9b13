//! What an edge says about itself.

use std::{collections::BTreeMap, fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize, Serializer};

use crate::Invalid;

const MAX_NAME_BYTES: usize = 63;
const MAX_VALUE_BYTES: usize = 255;

/// A set of `name=value` pairs: `K=V,K=V` as text, an object in JSON.
///
/// Every edge has one, so it is kept as that text, sorted, in a single shared allocation.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(try_from = "BTreeMap<String, String>")]
pub struct Labels(Arc<str>);

impl Labels {
    /// Checks each pair. Of two pairs with one name, the later wins.
    pub fn from_pairs<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self, Invalid> {
        let pairs: BTreeMap<_, _> = pairs.into_iter().collect();
        let unfit = |letter: char| letter == ',' || letter.is_control();
        for (name, value) in &pairs {
            if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(unfit) || name.contains('=') {
                let rule = "use 1 to 63 bytes without a comma, = or control character";
                return Err(Invalid::new("label name", name, rule));
            }
            if value.len() > MAX_VALUE_BYTES || value.contains(unfit) {
                let rule = "use at most 255 bytes without a comma or control character";
                return Err(Invalid::new("label value", value, rule));
            }
        }
        Ok(Self::join(&pairs))
    }

    fn join(pairs: &BTreeMap<&str, &str>) -> Self {
        if pairs.is_empty() {
            return Self::default();
        }
        Self(pairs.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(",").into())
    }

    /// The pairs, sorted by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.split(',').filter_map(|pair| pair.split_once('='))
    }

    /// The value of the label `name`.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.iter().find_map(|(own, value)| (own == name).then_some(value))
    }

    /// The number of pairs.
    pub fn len(&self) -> usize {
        self.iter().count()
    }

    /// Whether there is no pair.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether every pair of `other` is also here.
    pub fn includes(&self, other: &Self) -> bool {
        other.iter().all(|(name, value)| self.get(name) == Some(value))
    }

    /// These labels, with those of `fixed` taking the place of any with the same name.
    pub fn overridden_by(&self, fixed: &Self) -> Self {
        if fixed.is_empty() { self.clone() } else { Self::join(&self.iter().chain(fixed.iter()).collect()) }
    }

    /// The `K=V,K=V` form.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Labels {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let pairs = text.split(',').filter(|pair| !pair.trim().is_empty()).map(|pair| {
            let (name, value) =
                pair.split_once('=').ok_or_else(|| Invalid::new("label", pair, "write it as NAME=VALUE"))?;
            Ok((name.trim(), value.trim()))
        });
        Self::from_pairs(pairs.collect::<Result<Vec<_>, _>>()?)
    }
}

impl TryFrom<BTreeMap<String, String>> for Labels {
    type Error = Invalid;

    fn try_from(pairs: BTreeMap<String, String>) -> Result<Self, Invalid> {
        Self::from_pairs(pairs.iter().map(|(name, value)| (name.as_str(), value.as_str())))
    }
}

impl Serialize for Labels {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // Collected first, because binary formats want the length up front.
        serializer.collect_map(self.iter().collect::<Vec<_>>())
    }
}

impl fmt::Display for Labels {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&self.0)
    }
}
