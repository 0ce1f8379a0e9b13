//! Messages between the center and a relay below a parent, which travel on the parent's link.

use std::{collections::BTreeMap, fmt, marker::PhantomData};

use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{self, DeserializeOwned, DeserializeSeed, IgnoredAny, IntoDeserializer, MapAccess, Visitor},
};

use super::{Down, Up};
use crate::codec;

/// A parent's number for the link to one child. The parent never uses a number twice.
pub type ChildId = u64;

/// The way from the relay at the lower end of a link down to another relay. It lists each parent's number for the next
/// child, the highest parent first. The empty route leads to the relay at the end of the link itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Route(Vec<ChildId>);

impl Route {
    /// The first step and the rest, unless the route ends here.
    pub fn split_first(&self) -> Option<(ChildId, Self)> {
        self.0.split_first().map(|(first, rest)| (*first, Self(rest.into())))
    }

    /// The route to the relay's parent.
    pub fn parent(&self) -> Option<Self> {
        self.0.split_last().map(|(_, above)| Self(above.into()))
    }

    /// Whether the route leads to the relay at the end of the link itself.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Removes the relay at this route from `tree`, and all relays below it. It returns them highest first.
    pub fn prune<Relay>(&self, tree: &mut BTreeMap<Self, Relay>) -> Vec<Relay> {
        // Routes with the same beginning sort together, directly after that beginning.
        let from_here = tree.range(self..).map(|(route, _)| route);
        let subtree: Vec<Self> =
            from_here.take_while(|route| route.0.starts_with(&self.0)).cloned().collect();
        subtree.iter().filter_map(|route| tree.remove(route)).collect()
    }
}

/// A message from or for the relay at the end of `route`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(bound(serialize = "M: Serialize", deserialize = "M: DeserializeOwned"))]
pub struct Via<M> {
    route: Route,
    /// `None` stands for a message of a later release, which is skipped like any other.
    #[serde(serialize_with = "write", deserialize_with = "read_if_known")]
    message: Option<Box<M>>,
}

impl<M> Via<M> {
    pub(super) fn message(&self) -> Option<&M> {
        self.message.as_deref()
    }

    /// The route and the message, unless that is unknown.
    pub fn open(self) -> Option<(Route, M)> {
        Some((self.route, *self.message?))
    }
}

impl Up {
    /// This message from `child`, as its parent passes it up.
    pub fn passed_up(self, child: ChildId) -> Self {
        let mut via = match self {
            Self::Via(via) => via,
            own => Via { route: Route::default(), message: Some(Box::new(own)) },
        };
        via.route.0.insert(0, child);
        Self::Via(via)
    }

    /// The route to the relay that sent this, and its own message. `None` if that message is of a later release.
    pub fn traced(self) -> Option<(Route, Self)> {
        if let Self::Via(via) = self { via.open() } else { Some((Route::default(), self)) }
    }
}

impl Down {
    /// This message, for the relay at the end of `route`.
    pub fn along(self, route: &Route) -> Self {
        if route.is_empty() {
            return self;
        }
        Self::Via(Via { route: route.clone(), message: Some(Box::new(self)) })
    }
}

fn write<M: Serialize, S: Serializer>(message: &Option<Box<M>>, serializer: S) -> Result<S::Ok, S::Error> {
    match message {
        Some(message) => message.serialize(serializer),
        None => serializer.serialize_str("Unknown"),
    }
}

fn read_if_known<'de, M: DeserializeOwned, D: Deserializer<'de>>(
    from: D,
) -> Result<Option<Box<M>>, D::Error> {
    from.deserialize_any(IfKnown(PhantomData))
}

/// Reads a message, or skips it if `M` has no variant of its name.
struct IfKnown<M>(PhantomData<M>);

impl<'de, M: DeserializeOwned> Visitor<'de> for IfKnown<M> {
    type Value = Option<Box<M>>;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a link message")
    }

    fn visit_str<E: de::Error>(self, name: &str) -> Result<Self::Value, E> {
        let is_known = codec::variant_names::<M>().contains(&name);
        is_known.then(|| Box::deserialize(name.into_deserializer())).transpose()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let name: String = map.next_key()?.ok_or_else(|| de::Error::invalid_length(0, &self))?;
        if !codec::variant_names::<M>().contains(&name.as_str()) {
            return map.next_value().map(|IgnoredAny| None);
        }
        Box::deserialize(de::value::MapAccessDeserializer::new(AfterName { name: Some(name), rest: map }))
            .map(Some)
    }
}

/// A message whose name has been read already. It hands that name to the decoder again, and then the rest.
struct AfterName<A> {
    name: Option<String>,
    rest: A,
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for AfterName<A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, A::Error> {
        self.name.take().map(|name| seed.deserialize(name.into_deserializer())).transpose()
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, A::Error> {
        self.rest.next_value_seed(seed)
    }
}
