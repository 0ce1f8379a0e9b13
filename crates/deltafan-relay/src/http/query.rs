//! A request's query, and who is asking.

use std::{borrow::Cow, str::FromStr, sync::Arc};

use deltafan_core::{ChannelName, EdgeId, Labels, Profile, ProfileExtras, Role, protocol::Subscribe};
use deltafan_server::{
    HttpError,
    token::{Claims, TokenError, bearer},
};
use http::request::Parts;
use serde::Deserialize;

use crate::{config::Config, fanout::Identity, state::RelayState};

/// The parameters that any call may have, as text. Unknown ones are ignored, because HTTP caches add some.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Query<'a> {
    #[serde(borrow)]
    token: Cow<'a, str>,
    #[serde(borrow)]
    edge: Option<Cow<'a, str>>,
    #[serde(borrow)]
    pub(super) labels: Cow<'a, str>,
    #[serde(borrow)]
    release: Cow<'a, str>,
    #[serde(borrow)]
    instance: Cow<'a, str>,
    #[serde(borrow)]
    pub(super) since: Cow<'a, str>,
    #[serde(borrow)]
    digest: Cow<'a, str>,
    #[serde(borrow)]
    sig: Cow<'a, str>,
    #[serde(borrow)]
    snapshot: Option<Cow<'a, str>>,
    #[serde(borrow)]
    withdraw: Option<Cow<'a, str>>,
    #[serde(borrow)]
    pub(super) wait: Cow<'a, str>,
    #[serde(borrow)]
    pub(super) acked: Cow<'a, str>,
    #[serde(borrow)]
    pub(super) audits: Cow<'a, str>,
    #[serde(borrow)]
    packs: Option<Cow<'a, str>>,
    #[serde(borrow)]
    stale_first: Option<Cow<'a, str>>,
    #[serde(borrow)]
    checks_expiry: Option<Cow<'a, str>>,
    #[serde(borrow)]
    current: Option<Cow<'a, str>>,
    #[serde(borrow)]
    heartbeat: Cow<'a, str>,
    #[serde(borrow)]
    pub(super) version: Cow<'a, str>,
    #[serde(borrow)]
    pub(super) offset: Cow<'a, str>,
    #[serde(borrow)]
    pub(super) base: Cow<'a, str>,
}

impl<'a> Query<'a> {
    pub(super) fn of(request: &'a Parts) -> Result<Self, HttpError> {
        serde_urlencoded::from_str(request.uri.query().unwrap_or_default())
            .map_err(|cause| HttpError::bad_request("bad_query", format!("the query is malformed: {cause}")))
    }

    /// The token from the header, or else from the query, where browsers must put it.
    pub(super) fn token<'b>(&'b self, request: &'b Parts) -> &'b str {
        bearer(&request.headers).unwrap_or(&self.token)
    }

    /// Verifies the token, and requires one of `roles`. If a genuine token is refused, the center is told.
    pub(super) fn claims(
        &self,
        request: &Parts,
        state: &RelayState,
        roles: &[Role],
    ) -> Result<Arc<Claims>, HttpError> {
        let claims = state.verifier.identify(Some(self.token(request)))?;
        state.verifier.recheck(&claims, state.clock.now()).inspect_err(|cause| {
            let edge = self.edge().filter(|_| claims.role == Role::Edge);
            state.refusals.report(&claims, edge.as_ref(), cause.code(), None);
        })?;
        claims.require_role(roles).map(|()| claims)
    }

    /// The edge's id, if it is a valid one.
    pub(super) fn edge(&self) -> Option<EdgeId> {
        self.edge.as_ref()?.parse().ok()
    }

    /// Who is asking, from the query and the verified token.
    pub(super) fn identity(&self, claims: &Claims, state: &RelayState) -> Result<Identity, HttpError> {
        // An empty id is refused. If it were read as no id, the edge would silently become an observer.
        let edge = self.edge.as_deref().map(|edge| parse::<EdgeId>("edge", edge)).transpose()?;
        if let Some(edge) = &edge {
            claims.require_edge(edge)?;
        }
        Ok(Identity {
            edge,
            profile: self.profile(claims, state)?,
            checks_expiry: switch("checks_expiry", self.checks_expiry.as_deref())?,
            instance: self.instance.parse().ok(),
            key: claims.update_key,
            token: claims.id.as_str().parse().map_err(|_| TokenError::Invalid)?,
            token_is_bound: claims.edge.is_some(),
        })
    }

    /// What the edge says of itself in the query, with what its token says of it.
    fn profile(&self, claims: &Claims, state: &RelayState) -> Result<Profile, HttpError> {
        Ok(Profile {
            labels: self.own_labels(&state.config)?.overridden_by(&claims.labels),
            presence: claims.presence,
            only_receives: false,
            release: optional("release", &self.release)?.map(|release| state.share(release)),
            extras: ProfileExtras {},
        })
    }

    fn own_labels(&self, config: &Config) -> Result<Labels, HttpError> {
        let own = optional::<Labels>("labels", &self.labels)?.unwrap_or_default();
        let count = own.len();
        let limit = config.limits.max_labels;
        if count > limit {
            let message = format!("an edge may have {limit} labels, and this one has {count}");
            return Err(HttpError::bad_request("too_many_labels", message));
        }
        Ok(own)
    }

    pub(super) fn takes_packs(&self) -> Result<bool, HttpError> {
        switch("packs", self.packs.as_deref())
    }

    pub(super) fn wants_stale_first(&self) -> Result<bool, HttpError> {
        switch("stale_first", self.stale_first.as_deref())
    }

    pub(super) fn wants_current(&self) -> Result<bool, HttpError> {
        switch("current", self.current.as_deref())
    }

    /// The heartbeat that the edge asks for, cut to `--max-heartbeat`. It is 0, which stands for the relay's
    /// own heartbeat, unless the edge asks for a longer one than that.
    pub(super) fn heartbeat_seconds(&self, config: &Config) -> Result<u16, HttpError> {
        let asked = optional::<u64>("heartbeat", &self.heartbeat)?.unwrap_or(0);
        let asked = asked.min(config.max_heartbeat.as_secs());
        Ok(if asked > config.heartbeat.as_secs() { asked.try_into().unwrap_or(u16::MAX) } else { 0 })
    }

    pub(super) fn subscribe(&self, channel: ChannelName) -> Result<Subscribe, HttpError> {
        let subscribe = Subscribe {
            channel,
            version: optional("since", &self.since)?.unwrap_or_default(),
            digest: optional("digest", &self.digest)?,
            sig: optional("sig", &self.sig)?,
            snapshot: switch("snapshot", self.snapshot.as_deref())?,
            withdraw: switch("withdraw", self.withdraw.as_deref())?,
        };
        if self.takes_packs()? {
            subscribe.check_for_packs().map_err(|cause| HttpError::bad_request("bad_query", cause))?;
        }
        Ok(subscribe)
    }
}

/// `None` if the parameter is missing or empty.
pub(super) fn optional<T: FromStr<Err: std::fmt::Display>>(
    name: &str,
    text: &str,
) -> Result<Option<T>, HttpError> {
    if text.is_empty() { Ok(None) } else { parse(name, text).map(Some) }
}

/// Parses a parameter that is on or off. Its name without a value turns it on.
fn switch(name: &str, text: Option<&str>) -> Result<bool, HttpError> {
    match text.map(str::to_ascii_lowercase).as_deref() {
        None | Some("false" | "0") => Ok(false),
        Some("true" | "1" | "") => Ok(true),
        Some(_) => Err(HttpError::bad_request("bad_query", format!("{name}: use true or false"))),
    }
}

fn parse<T: FromStr<Err: std::fmt::Display>>(name: &str, text: &str) -> Result<T, HttpError> {
    text.parse().map_err(|cause| HttpError::bad_request("bad_query", format!("{name}: {cause}")))
}
