//! A stream's socket, with or without TLS. Nothing here blocks.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::Shutdown,
};

use mio::net::TcpStream;
use rustls::ServerConnection;

/// Bytes are encrypted one record at a time, so that a full socket leaves at most one record in memory.
const TLS_RECORD_BYTES: usize = 16 << 10;

#[derive(Debug)]
pub(crate) struct Socket {
    pub(super) tcp: TcpStream,
    tls: Option<Box<ServerConnection>>,
}

/// What one read gave.
pub(super) struct Arrived {
    /// This is zero at the end of the stream.
    pub(super) size_bytes: usize,
    /// The kernel had no more, so another read would only cost a system call.
    pub(super) drained: bool,
}

impl Socket {
    pub(crate) fn new(tcp: std::net::TcpStream, tls: Option<ServerConnection>) -> Self {
        Self { tcp: TcpStream::from_std(tcp), tls: tls.map(Box::new) }
    }

    pub(super) fn read(&mut self, buffer: &mut [u8]) -> io::Result<Arrived> {
        let mut source = ShortReads { tcp: &mut self.tcp, drained: false };
        let Some(tls) = &mut self.tls else {
            return source.read(buffer).map(|size_bytes| Arrived { size_bytes, drained: source.drained });
        };
        loop {
            match tls.reader().read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock && !source.drained => {
                    tls.read_tls(&mut source)?;
                    tls.process_new_packets().map_err(io::Error::other)?;
                }
                read => {
                    let size_bytes = read?;
                    return Ok(Arrived { size_bytes, drained: source.drained && size_bytes < buffer.len() });
                }
            }
        }
    }

    /// Writes as much as the socket has room for, and returns how many bytes that was.
    pub(super) fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else { return zero_if_full(self.tcp.write(bytes)) };
        let mut taken = 0;
        while flush(tls, &mut self.tcp)? && taken < bytes.len() {
            let record_end = bytes.len().min(taken + TLS_RECORD_BYTES);
            match tls.writer().write(&bytes[taken..record_end])? {
                0 => return Err(ErrorKind::WriteZero.into()),
                more => taken += more,
            }
        }
        Ok(taken)
    }

    /// Whether TLS still holds bytes that the socket has not taken. An empty `write` tries to send them.
    pub(super) fn holds_unsent(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.wants_write())
    }

    /// Says that nothing more will come, and leaves the other direction open.
    pub(super) fn finish(&mut self) {
        if let Some(tls) = &mut self.tls {
            tls.send_close_notify();
            let _ = flush(tls, &mut self.tcp);
        }
        let _ = self.tcp.shutdown(Shutdown::Write);
    }
}

/// Sends the bytes that TLS holds, and returns whether all of them went out.
fn flush(tls: &mut ServerConnection, tcp: &mut TcpStream) -> io::Result<bool> {
    while tls.wants_write() {
        if zero_if_full(tls.write_tls(tcp))? == 0 {
            return Ok(false);
        }
    }
    Ok(true)
}

fn zero_if_full(written: io::Result<usize>) -> io::Result<usize> {
    written.or_else(|error| if error.kind() == ErrorKind::WouldBlock { Ok(0) } else { Err(error) })
}

/// A reader that notes whether its last read left room in the buffer, which means that the kernel had no
/// more.
struct ShortReads<'a> {
    tcp: &'a mut TcpStream,
    drained: bool,
}

impl Read for ShortReads<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let size_bytes = self.tcp.read(buffer)?;
        // The end of the stream does not count as drained, so that the caller reads once more and finds it.
        self.drained = size_bytes > 0 && size_bytes < buffer.len();
        Ok(size_bytes)
    }
}
