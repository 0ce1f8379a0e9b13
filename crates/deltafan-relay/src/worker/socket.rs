//! A stream's socket, with or without TLS. Nothing here blocks.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::Shutdown,
};

use mio::net::TcpStream;
use rustls::ServerConnection;

/// Encrypted one record at a time, so that a full socket leaves no more than one in memory.
const TLS_RECORD_BYTES: usize = 16 << 10;

#[derive(Debug)]
pub(crate) struct Socket {
    pub(super) tcp: TcpStream,
    tls: Option<Box<ServerConnection>>,
}

/// What one read gave.
pub(super) struct Arrived {
    /// Zero at the end of the stream.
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

    /// Writes what there is room for, and says how much that was.
    pub(super) fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else { return or_no_room(self.tcp.write(bytes)) };
        let mut taken = 0;
        while flush(tls, &mut self.tcp)? && taken < bytes.len() {
            match tls.writer().write(&bytes[taken..bytes.len().min(taken + TLS_RECORD_BYTES)])? {
                0 => return Err(ErrorKind::WriteZero.into()),
                more => taken += more,
            }
        }
        Ok(taken)
    }

    /// Whether TLS still holds bytes that were written. Writing nothing pushes them on.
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

/// Returns whether everything went out.
fn flush(tls: &mut ServerConnection, tcp: &mut TcpStream) -> io::Result<bool> {
    while tls.wants_write() {
        if or_no_room(tls.write_tls(tcp))? == 0 {
            return Ok(false);
        }
    }
    Ok(true)
}

fn or_no_room(written: io::Result<usize>) -> io::Result<usize> {
    written.or_else(|error| if error.kind() == ErrorKind::WouldBlock { Ok(0) } else { Err(error) })
}

/// Notes whether the last read left room in its buffer.
struct ShortReads<'a> {
    tcp: &'a mut TcpStream,
    drained: bool,
}

impl Read for ShortReads<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // The end of the stream is left for the caller to find, by reading once more.
        self.tcp.read(buffer).inspect(|size| self.drained = (1..buffer.len()).contains(size))
    }
}
