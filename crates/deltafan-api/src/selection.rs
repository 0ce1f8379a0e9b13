//! Which edges a call is about.

use std::fmt::Display;
use std::str::FromStr;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use utoipa::ToSchema;

/// Which of the edges that are away are expected to ack.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Of {
    /// Every steady edge, and others that have been online since the publish.
    #[default]
    All,
    /// Only those that have been online since the publish.
    Online,
}

/// A list in one query parameter, joined by commas. An empty one narrows nothing, and is left out.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct List<Item>(pub Vec<Item>);

impl<Item> Default for List<Item> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<Item: Display> Serialize for List<Item> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let items: Vec<_> = self.0.iter().map(ToString::to_string).collect();
        (!items.is_empty()).then(|| items.join(",")).serialize(serializer)
    }
}

impl<'de, Item: FromStr<Err: Display>> Deserialize<'de> for List<Item> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // An empty item is refused. It often comes from a variable that is not set in a script, and reading it as
        // "every edge" would select far more than was meant.
        let parse = |item: &str| match item.trim() {
            "" => Err(D::Error::custom("a list has an empty item")),
            item => item.parse().map_err(D::Error::custom),
        };
        let text = String::deserialize(deserializer)?;
        let items: Result<Vec<Item>, D::Error> = text.split(',').map(parse).collect();
        items.map(Self)
    }
}
