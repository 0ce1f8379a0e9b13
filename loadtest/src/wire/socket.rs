//! A non-blocking connection, with or without TLS, that holds no buffer of its own while idle.

use std::io::{self, ErrorKind, Read, Write};
use std::mem;

use mio::net::TcpStream;

const READ_BYTES: usize = 256 * 1024;

/// Shared by all the sockets of one thread.
pub(crate) struct ReadBuffers {
    scratch: Box<[u8]>,
    /// What the last [`Socket::receive`] produced.
    pub(crate) input: Vec<u8>,
}

impl Default for ReadBuffers {
    fn default() -> Self {
        Self { scratch: vec![0; READ_BYTES].into(), input: Vec::new() }
    }
}

/// Whether the other side can still send.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Peer {
    Open,
    Closed,
}

pub(crate) struct Socket {
    tcp: TcpStream,
    tls: Option<Box<rustls::Connection>>,
    unsent: Vec<u8>,
    unparsed: Vec<u8>,
}

impl Socket {
    pub(crate) fn new(tcp: TcpStream, tls: Option<rustls::Connection>) -> Self {
        let tls = tls.map(|mut tls| {
            tls.set_buffer_limit(None);
            Box::new(tls)
        });
        Self { tcp, tls, unsent: Vec::new(), unparsed: Vec::new() }
    }

    /// Writes at once, and keeps for [`Socket::flush`] whatever the kernel does not take.
    pub(crate) fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        if let Some(tls) = &mut self.tls {
            tls.writer().write_all(bytes)?;
            return self.flush();
        }
        let written = if self.unsent.is_empty() { unless_blocked(self.tcp.write(bytes))? } else { None };
        self.unsent.extend_from_slice(&bytes[written.unwrap_or(0)..]);
        Ok(())
    }

    pub(crate) fn flush(&mut self) -> io::Result<()> {
        if let Some(tls) = &mut self.tls {
            while tls.wants_write() && unless_blocked(tls.write_tls(&mut self.tcp))?.is_some() {}
        } else if !self.unsent.is_empty()
            && let Some(written) = unless_blocked(self.tcp.write(&self.unsent))?
        {
            self.unsent = self.unsent.split_off(written);
        }
        Ok(())
    }

    /// Fills `buffers.input` with what was kept last time and all that has arrived since.
    ///
    /// A short read proves the socket empty, which saves the second `read` that would only say so. The
    /// end of the stream hides behind such a read, so the poll's own word on it comes in as `hint`.
    pub(crate) fn receive(&mut self, buffers: &mut ReadBuffers, hint: Peer) -> io::Result<Peer> {
        if self.unparsed.is_empty() {
            buffers.input.clear();
        } else {
            buffers.input = mem::take(&mut self.unparsed);
        }
        let peer = loop {
            let length = match unless_blocked(self.tcp.read(&mut buffers.scratch))? {
                None => break Peer::Open,
                Some(0) => break Peer::Closed,
                Some(length) => length,
            };
            match &mut self.tls {
                Some(tls) => decrypt(tls, &buffers.scratch[..length], &mut buffers.input)?,
                None => buffers.input.extend_from_slice(&buffers.scratch[..length]),
            }
            if length < READ_BYTES && hint == Peer::Open {
                break Peer::Open;
            }
        };
        if peer == Peer::Open {
            self.flush()?;
        }
        Ok(peer)
    }

    /// Keeps the input past `parsed_bytes` for the next [`Socket::receive`].
    pub(crate) fn keep(&mut self, buffers: &mut ReadBuffers, parsed_bytes: usize) {
        if parsed_bytes == 0 && buffers.input.len() * 2 > buffers.input.capacity() {
            // A large message that is still arriving is moved, not copied on every read.
            self.unparsed = mem::take(&mut buffers.input);
        } else {
            self.unparsed = buffers.input[parsed_bytes..].to_vec();
        }
    }
}

fn decrypt(tls: &mut rustls::Connection, mut records: &[u8], plain: &mut Vec<u8>) -> io::Result<()> {
    while !records.is_empty() && tls.read_tls(&mut records)? > 0 {
        let state = tls.process_new_packets().map_err(io::Error::other)?;
        let start = plain.len();
        plain.resize(start + state.plaintext_bytes_to_read(), 0);
        tls.reader().read_exact(&mut plain[start..])?;
    }
    Ok(())
}

/// `None` where the call would have blocked.
pub(crate) fn unless_blocked<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        Err(error) => Err(error),
    }
}
