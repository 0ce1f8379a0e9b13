//! HTTP/1.1 responses, as far as an edge needs them.

use std::borrow::Cow;

use anyhow::{Context, Result, anyhow};
use httparse::Status;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Framing {
    Length(usize),
    Chunked,
    UntilClose,
}

pub(crate) struct Head {
    pub(crate) status: u16,
    pub(crate) framing: Framing,
    pub(crate) size_bytes: usize,
}

pub(crate) struct Response<'a> {
    pub(crate) status: u16,
    pub(crate) body: Cow<'a, [u8]>,
    pub(crate) size_bytes: usize,
}

/// The status line and headers, or `None` if they are not yet complete.
pub(crate) fn parse_head(input: &[u8]) -> Result<Option<Head>> {
    let mut headers = [httparse::EMPTY_HEADER; 32];
    let mut response = httparse::Response::new(&mut headers);
    let Status::Complete(size_bytes) = response.parse(input).context("the answer is not HTTP")? else {
        return Ok(None);
    };
    let status = response.code.unwrap_or_default();
    let header = |name: &str| response.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
    let framing = if matches!(status, 101 | 204 | 304) {
        Framing::Length(0)
    } else if header("transfer-encoding").is_some() {
        Framing::Chunked
    } else if let Some(length) = header("content-length") {
        Framing::Length(str::from_utf8(length.value)?.parse().context("bad Content-Length")?)
    } else {
        Framing::UntilClose
    };
    Ok(Some(Head { status, framing, size_bytes }))
}

/// The first chunk's data and its size on the wire, or `None` if it is not yet complete.
pub(crate) fn parse_chunk(input: &[u8]) -> Result<Option<(&[u8], usize)>> {
    let parsed = httparse::parse_chunk_size(input).map_err(|_| anyhow!("bad HTTP chunk size"))?;
    let Status::Complete((start, length)) = parsed else { return Ok(None) };
    let end = start.saturating_add(length as usize);
    Ok((input.len().saturating_sub(2) >= end).then(|| (&input[start..end], end + 2)))
}

/// A response with its whole body, or `None` if it is not yet complete.
pub(crate) fn parse_response(input: &[u8]) -> Result<Option<Response<'_>>> {
    let Some(Head { status, framing, mut size_bytes }) = parse_head(input)? else { return Ok(None) };
    let body = match framing {
        Framing::Length(length) => {
            let Some(body) = input[size_bytes..].get(..length) else { return Ok(None) };
            size_bytes += length;
            Cow::Borrowed(body)
        }
        Framing::Chunked => {
            let mut body = Vec::new();
            loop {
                let Some((data, chunk_bytes)) = parse_chunk(&input[size_bytes..])? else { return Ok(None) };
                size_bytes += chunk_bytes;
                if data.is_empty() {
                    break Cow::Owned(body);
                }
                body.extend_from_slice(data);
            }
        }
        Framing::UntilClose => return Err(anyhow!("HTTP {status} with a body of no stated length")),
    };
    Ok(Some(Response { status, body, size_bytes }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn response_parses_only_when_whole() {
        let chunked = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n1\r\nc\r\n0\r\n\r\n";
        for wire in ["HTTP/1.1 200 OK\r\ncontent-length: 3\r\n\r\nabc", chunked].map(str::as_bytes) {
            let response = parse_response(wire).unwrap().unwrap();
            assert_eq!(
                (response.status, &*response.body, response.size_bytes),
                (200, &b"abc"[..], wire.len())
            );
            assert!((0..wire.len()).all(|cut| parse_response(&wire[..cut]).unwrap().is_none()));
        }
    }
}
