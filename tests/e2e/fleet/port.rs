//! Ports that no other test can take, even while their server is down.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::ops::Range;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

/// Below the ports that the kernel gives to outgoing connections, and to whoever asks for port 0.
const PORTS: Range<u16> = 20_000..32_000;

/// A port for TCP and UDP that belongs to this test until its process ends.
pub(crate) fn free_port() -> u16 {
    loop {
        let port = fastrand::u16(PORTS);
        if claim(port) && is_unused(port) {
            return port;
        }
    }
}

/// The same, as `127.0.0.1:PORT`.
pub(super) fn free_address() -> String {
    format!("127.0.0.1:{}", free_port())
}

/// Each test is a process of its own. Only one can hold an abstract socket's name, and the kernel frees
/// the name when that process ends.
fn claim(port: u16) -> bool {
    let name = SocketAddr::from_abstract_name(format!("deltafan-test-port-{port}")).unwrap();
    match UnixDatagram::bind_addr(&name) {
        Ok(socket) => {
            std::mem::forget(socket);
            true
        }
        Err(error) if error.kind() == ErrorKind::AddrInUse => false,
        Err(error) => panic!("cannot claim port {port}: {error}"),
    }
}

fn is_unused(port: u16) -> bool {
    let address = (Ipv4Addr::LOCALHOST, port);
    TcpListener::bind(address).is_ok() && UdpSocket::bind(address).is_ok()
}
