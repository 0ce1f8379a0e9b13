//! The HTTP protocol of Nacos 1.x, and the login that later clients use too.

use std::time::Duration;

use deltafan_server::HttpError;
use http::{HeaderValue, Method, StatusCode};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::time::{Instant, timeout_at};

use super::{Listed, login, login::Credential};
use crate::{
    Peer, Who,
    body::malformed,
    edges::Item,
    http1::{self, BETWEEN_POLLS, JSON, LONGEST_POLL, Parameters, Request, Response, TEXT, header, reply},
};

const FIELD_END: char = '\u{2}';
const LINE_END: char = '\u{1}';
/// Old clients give up at the very time that they name.
const HEAD_START: Duration = Duration::from_millis(500);

enum Call {
    Login(String),
    Read(Who, Item),
    Listen(Poll),
}

struct Poll {
    who: Who,
    listed: Vec<Listed>,
    /// For each of `listed`, how the response names it.
    lines: Vec<String>,
    wait: Duration,
}

pub(crate) async fn respond(request: Request, peer: &Peer<'_>) -> Result<Response, HttpError> {
    let response = match parse(request, peer) {
        Ok(Call::Login(body)) => Ok(reply(JSON, body)),
        // Boxed, so that a waiting poll does not carry its room.
        Ok(Call::Read(who, item)) => Box::pin(read(&item, &who, peer)).await,
        Ok(Call::Listen(poll)) => listen(&poll, peer).await,
        Err(refusal) => Err(refusal),
    };
    // Nacos's clients know no 401.
    response.map_err(|refusal| match refusal.status {
        StatusCode::UNAUTHORIZED => HttpError { status: StatusCode::FORBIDDEN, ..refusal },
        _ => refusal,
    })
}

fn parse(request: Request, peer: &Peer<'_>) -> Result<Call, HttpError> {
    let (request, form) = request.into_parts();
    let (parameters, headers) = (Parameters::of(&request.uri, &form), &request.headers);
    let (user, password) = (parameters.get("username"), parameters.get("password"));
    let identify = || {
        let bearer = deltafan_server::token::bearer(headers).unwrap_or_default();
        let places = [parameters.get("accessToken"), header(headers, "accesstoken"), bearer];
        let access_token = places.into_iter().find(|token| !token.is_empty()).unwrap_or_default();
        let labels = [("app", header(headers, "client-appname")), ("tag", header(headers, "vipserver-tag"))];
        Credential { access_token, user, password }.identify(peer.source(headers), labels, peer)
    };
    // What comes before is the context path, which clients may set.
    let is = |method, path| request.method == method && request.uri.path().ends_with(path);
    if ["/v1/auth/login", "/v1/auth/users/login", "/v3/auth/user/login"]
        .iter()
        .any(|it| is(Method::POST, *it))
    {
        login::respond(user, password, peer).map(Call::Login)
    } else if is(Method::GET, "/v1/cs/configs") && parameters.get("search").is_empty() {
        let item = super::item(parameters.get("tenant"), parameters.get("group"), parameters.get("dataId"))?;
        Ok(Call::Read(identify()?, item))
    } else if is(Method::POST, "/v1/cs/configs/listener") {
        let who = identify()?;
        let (listed, lines) = parse_listed(parameters.get("Listening-Configs"))?;
        let may_wait = header(headers, "long-pulling-timeout-no-hangup") != "true";
        let wait = header(headers, "long-pulling-timeout").parse().ok().filter(|_| may_wait);
        let wait = Duration::from_millis(wait.unwrap_or(0)).saturating_sub(HEAD_START).min(LONGEST_POLL);
        Ok(Call::Listen(Poll { who, listed, lines, wait }))
    } else {
        Err(http1::unsupported(super::UNSUPPORTED))
    }
}

fn parse_listed(text: &str) -> Result<(Vec<Listed>, Vec<String>), HttpError> {
    let unreadable =
        || malformed("Listening-Configs must list a data id, a group, an MD5 and perhaps a namespace");
    let parse = |line: &str| {
        let fields: Vec<_> = line.splitn(5, FIELD_END).collect();
        let (data_id, group, md5, tenant) = match fields[..] {
            [data_id, group, md5] => (data_id, group, md5, ""),
            [data_id, group, md5, tenant] => (data_id, group, md5, tenant),
            _ => return Err(unreadable()),
        };
        let listed = Listed { item: super::item(tenant, group, data_id)?, md5: super::md5(md5) };
        let tenant = if tenant.is_empty() { String::new() } else { format!("{FIELD_END}{tenant}") };
        Ok((listed, format!("{data_id}{FIELD_END}{group}{tenant}{LINE_END}")))
    };
    let lines = text.split(LINE_END).filter(|line| !line.trim().is_empty());
    let (mut listed, mut lines): (Vec<_>, Vec<_>) = lines.map(parse).collect::<Result<_, _>>()?;
    super::check_count(listed.len())?;
    listed.shrink_to_fit();
    lines.shrink_to_fit();
    if listed.is_empty() { Err(unreadable()) } else { Ok((listed, lines)) }
}

async fn read(item: &Item, who: &Who, peer: &Peer<'_>) -> Result<Response, HttpError> {
    let (_, Some(text)) = super::read(item, who, peer).await? else {
        return Ok(http1::with_status(StatusCode::NOT_FOUND, "config data not exist"));
    };
    let mut response = reply(TEXT, text.bytes.clone());
    let headers = response.headers_mut();
    headers.insert("config-type", HeaderValue::from_static(super::config_type(item)));
    headers.extend(text.md5.parse().ok().map(|md5| (http::HeaderName::from_static("content-md5"), md5)));
    Ok(response)
}

async fn listen(Poll { who, listed, lines, wait }: &Poll, peer: &Peer<'_>) -> Result<Response, HttpError> {
    let deadline = Instant::now() + *wait;
    super::authorize(listed, who, peer)?;
    let mut listener = peer.gateways.edges.listen(who);
    listener.watch(listed.iter().map(|listed| &listed.item))?;
    let changed = loop {
        let next_change = listener.handle().changed();
        let changed = Box::pin(super::changes(listed, (who, listener.handle()), peer)).await;
        if !changed.as_ref().is_ok_and(Vec::is_empty) || timeout_at(deadline, next_change).await.is_err() {
            break changed;
        }
    };
    super::authorize(listed, who, peer)?;
    listener.leave_for(BETWEEN_POLLS);
    let encode = |place: usize| utf8_percent_encode(&lines[place], NON_ALPHANUMERIC);
    Ok(reply(TEXT, changed?.into_iter().flat_map(encode).collect::<String>()))
}
