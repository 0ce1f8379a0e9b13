//! The HTTP protocol of Nacos 1.x, and the login that later clients use too.

use std::time::Duration;

use deltafan_server::HttpError;
use http::{HeaderValue, Method, StatusCode};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::time::{Instant, timeout_at};

use super::{Listed, login, login::Credential};
use crate::{
    edge::Item,
    http1::{self, BETWEEN_POLLS, JSON, LONGEST_POLL, Parameters, Request, Response, TEXT, header, reply},
    peer::Peer,
    refusal::{malformed, unsupported},
    who::Who,
};

const LOGIN_PATHS: [&str; 3] = ["/v1/auth/login", "/v1/auth/users/login", "/v3/auth/user/login"];
const FIELD_END: char = '\u{2}';
const LINE_END: char = '\u{1}';
/// A poll ends this much before the timeout that its client names, because old clients give up at that very time.
const HEAD_START: Duration = Duration::from_millis(500);

enum Call {
    Login(String),
    Read(Who, Item),
    Listen(Poll),
}

struct Poll {
    who: Who,
    listed: Vec<Listed>,
    /// For each of `listed`, the line that names it in the response.
    lines: Vec<String>,
    wait: Duration,
}

pub(crate) async fn respond(request: Request, peer: &Peer<'_>) -> Result<Response, HttpError> {
    let response = match parse(request, peer) {
        Ok(Call::Login(body)) => Ok(reply(JSON, body)),
        // The read is boxed, so that it does not enlarge every poll that waits.
        Ok(Call::Read(who, item)) => Box::pin(read(&item, &who, peer)).await,
        Ok(Call::Listen(poll)) => listen(&poll, peer).await,
        Err(refusal) => Err(refusal),
    };
    // Nacos's clients do not understand a 401, so they get a 403.
    response.map_err(|refusal| match refusal.status {
        StatusCode::UNAUTHORIZED => HttpError { status: StatusCode::FORBIDDEN, ..refusal },
        _ => refusal,
    })
}

fn parse(request: Request, peer: &Peer<'_>) -> Result<Call, HttpError> {
    let (request, form) = request.into_parts();
    let parameters = Parameters::of(&request.uri, &form);
    let headers = &request.headers;
    let user = parameters.get("username");
    let password = parameters.get("password");
    let identify = || {
        let bearer = deltafan_server::token::bearer(headers).unwrap_or_default();
        let places = [parameters.get("accessToken"), header(headers, "accesstoken"), bearer];
        let access_token = places.into_iter().find(|token| !token.is_empty()).unwrap_or_default();
        let labels = [("app", header(headers, "client-appname")), ("tag", header(headers, "vipserver-tag"))];
        Credential { access_token, user, password }.identify(peer.source(headers), labels, peer)
    };
    // Only the end of the path counts. What comes before it is the context path, which clients may set.
    let is = |method, path| request.method == method && request.uri.path().ends_with(path);
    if LOGIN_PATHS.into_iter().any(|path| is(Method::POST, path)) {
        login::respond(user, password, peer).map(Call::Login)
    } else if is(Method::GET, "/v1/cs/configs") && parameters.get("search").is_empty() {
        let item = super::item(parameters.get("tenant"), parameters.get("group"), parameters.get("dataId"))?;
        Ok(Call::Read(identify()?, item))
    } else if is(Method::POST, "/v1/cs/configs/listener") {
        let who = identify()?;
        let may_wait = header(headers, "long-pulling-timeout-no-hangup") != "true";
        let wait = header(headers, "long-pulling-timeout").parse().ok().filter(|_| may_wait);
        let wait = Duration::from_millis(wait.unwrap_or(0)).saturating_sub(HEAD_START).min(LONGEST_POLL);
        Poll::parse(who, parameters.get("Listening-Configs"), wait).map(Call::Listen)
    } else {
        Err(unsupported(super::UNSUPPORTED))
    }
}

impl Poll {
    /// `configs` has a line for each configuration that the client listens to.
    fn parse(who: Who, configs: &str, wait: Duration) -> Result<Self, HttpError> {
        let unreadable =
            || malformed("Listening-Configs must list a data id, a group, an MD5 and perhaps a namespace");
        let mut listed = Vec::new();
        let mut lines = Vec::new();
        for line in configs.split(LINE_END).filter(|line| !line.trim().is_empty()) {
            let mut fields = line.split(FIELD_END);
            let data_id = fields.next().ok_or_else(unreadable)?;
            let group = fields.next().ok_or_else(unreadable)?;
            let md5 = fields.next().ok_or_else(unreadable)?;
            let tenant = fields.next().unwrap_or_default();
            if fields.next().is_some() {
                return Err(unreadable());
            }
            listed.push(Listed { item: super::item(tenant, group, data_id)?, md5: super::md5(md5) });
            let tenant = if tenant.is_empty() { String::new() } else { format!("{FIELD_END}{tenant}") };
            lines.push(format!("{data_id}{FIELD_END}{group}{tenant}{LINE_END}"));
        }
        super::check_count(listed.len())?;
        if listed.is_empty() {
            return Err(unreadable());
        }
        // The poll keeps both lists in memory while it waits.
        listed.shrink_to_fit();
        lines.shrink_to_fit();
        Ok(Self { who, listed, lines, wait })
    }
}

async fn read(item: &Item, who: &Who, peer: &Peer<'_>) -> Result<Response, HttpError> {
    let Some(text) = super::read(item, who, peer).await?.text else {
        return Ok(http1::with_status(StatusCode::NOT_FOUND, "config data not exist"));
    };
    let mut response = reply(TEXT, text.bytes.clone());
    let headers = response.headers_mut();
    headers.insert("config-type", HeaderValue::from_static(super::config_type(item)));
    if let Ok(md5) = text.md5.parse() {
        headers.insert("content-md5", md5);
    }
    Ok(response)
}

async fn listen(Poll { who, listed, lines, wait }: &Poll, peer: &Peer<'_>) -> Result<Response, HttpError> {
    let deadline = Instant::now() + *wait;
    super::authorize(listed, who, peer)?;
    let mut listener = peer.gateways.edges.listen(who);
    listener.watch(listed.iter().map(|listed| &listed.item))?;
    let changed = loop {
        let next_change = listener.handle().changed();
        let changed = Box::pin(super::changes(listed, who, listener.handle(), peer)).await;
        if !changed.as_ref().is_ok_and(Vec::is_empty) || timeout_at(deadline, next_change).await.is_err() {
            break changed;
        }
    };
    // The client may have lost its right to a channel during the wait.
    super::authorize(listed, who, peer)?;
    listener.leave_for(BETWEEN_POLLS);
    let encode = |place: usize| utf8_percent_encode(&lines[place], NON_ALPHANUMERIC);
    Ok(reply(TEXT, changed?.into_iter().flat_map(encode).collect::<String>()))
}
