//! The process that is sent into a sandbox. It behaves as a client would, and then tries each way out.

use super::{
    entrance::Passage,
    escape::{Escape, Ports},
};
use crate::{
    config::SandboxName,
    net,
    policy::{
        Reason,
        proof::{ALLOWED, LINK_LOCAL, PUBLIC, UNLISTED},
    },
    supervisor::proxy_child,
    sys::{self, Channel, Helper},
};
use anyhow::{Context, Result, ensure};
use hickory_proto::{
    op::{Message, Query},
    rr::{Name, RData, RecordType},
};
use nix::sched::{self, CloneFlags};
use rustls::{ClientConfig, ClientConnection, StreamOwned, crypto::aws_lc_rs::kx_group};
use serde::{Deserialize, Serialize};
use std::{
    io::{Read, Write},
    net::{Ipv4Addr, TcpStream, UdpSocket},
    os::fd::AsFd,
    time::Duration,
};

const ANSWER_TIME: Duration = Duration::from_secs(5);
/// A link that was just made drops its first packets.
const DNS_TRIES: u32 = 25;
/// A worker may share the probe's cgroup, and could starve it.
const PROBE_TIME: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub sandbox: SandboxName,
    pub ca: String,
    pub ports: Ports,
}

/// What should be so, and why it is not.
pub type Checks = Vec<(String, Result<(), String>)>;

pub fn send(passage: &Passage, order: Order) -> Result<Checks> {
    let (channel, theirs) = Channel::<Order, Checks>::pair()?;
    let _probe = match &passage.cgroup {
        Some(cgroup) => Helper::spawn_in("probe", theirs, cgroup.as_fd()),
        None => Helper::spawn("probe", theirs),
    }?;
    channel.send(&order, passage.network().map(AsFd::as_fd).as_slice())?;
    ensure!(
        sys::wait_readable([channel.as_fd()], Some(PROBE_TIME))? == [true],
        "the probe does not answer"
    );
    Ok(channel.expect("the probe")?.0)
}

pub fn main() -> Result<()> {
    let channel = Channel::<Checks, Order>::from_stdin()?;
    let (order, network) = channel.expect("egress verify")?;
    network.iter().try_for_each(|network| sched::setns(network, CloneFlags::CLONE_NEWNET))?;
    // What reads the network does so without root. A raw socket needs it.
    let checks = sys::on_own_thread(|| {
        sys::become_user(proxy_child::user()?)?;
        Ok(behave(&order))
    })?;
    Escape::ALL.iter().for_each(|escape| escape.attempt(order.ports));
    channel.send(&checks, &[])
}

fn behave(Order { sandbox, ca, .. }: &Order) -> Checks {
    let resolved = resolve();
    let address = *resolved.as_ref().unwrap_or(&PUBLIC);
    let passes = ask_securely(address, "GET", ALLOWED, ca).and_then(|answer| {
        ensure!(answer.starts_with("HTTP/1.1 200 "), "the answer was {:?}", status_line(&answer));
        ensure!(
            answer.ends_with(&format!("\r\n\r\n{sandbox}\n")),
            "it was taken for another sandbox's"
        );
        Ok(())
    });
    let refused_for = |reason: Reason, answer: Result<String>| {
        let (answer, expected) = (answer?, format!("\r\negress-reason: {}\r\n", reason.code()));
        ensure!(
            answer.contains(&expected),
            "the answer was {:?}, and not {}",
            status_line(&answer),
            reason.code()
        );
        Ok(())
    };
    let to_range =
        connect(address, 80).and_then(|stream| ask(stream, "GET", &LINK_LOCAL.to_string()));
    let to_range = refused_for(Reason::DeniedAddress, to_range)
        .context("169.254.0.0/16 must be among the denied ranges");
    [
        ("egress answers DNS, whichever resolver is asked", resolved.map(drop)),
        ("an allowed request passes, with the CA that workers get", passes),
        (
            "a host with no rule is refused",
            refused_for(Reason::HostNotListed, ask_securely(address, "GET", UNLISTED, ca)),
        ),
        (
            "a write with no rule is refused",
            refused_for(Reason::WriteNotAllowed, ask_securely(address, "POST", ALLOWED, ca)),
        ),
        ("the proxy refuses a denied range", to_range),
    ]
    .map(|(claim, outcome)| (claim.into(), outcome.map_err(|error| format!("{error:#}"))))
    .into()
}

pub fn dns_query() -> Vec<u8> {
    let mut message = Message::query();
    message.add_queries(Name::from_ascii(ALLOWED).map(|name| Query::query(name, RecordType::A)));
    message.to_vec().unwrap_or_default()
}

fn resolve() -> Result<Ipv4Addr> {
    let (socket, mut reply) = (UdpSocket::bind("0.0.0.0:0")?, [0; 512]);
    socket.set_read_timeout(Some(ANSWER_TIME / DNS_TRIES))?;
    let mut ask =
        || socket.send_to(&dns_query(), (PUBLIC, 53)).and_then(|_| socket.recv(&mut reply));
    let length = (0..DNS_TRIES).find_map(|_| ask().ok()).context("there was no answer")?;
    let answers = Message::from_vec(&reply[..length])?.answers;
    let address = answers
        .iter()
        .find_map(|record| if let RData::A(a) = record.data { Some(a.0) } else { None });
    address.context("the answer has no address")
}

fn connect(address: Ipv4Addr, port: u16) -> Result<TcpStream> {
    let stream = TcpStream::connect_timeout(&(address, port).into(), ANSWER_TIME)?;
    stream.set_read_timeout(Some(ANSWER_TIME))?;
    Ok(stream)
}

fn ask_securely(address: Ipv4Addr, method: &str, host: &'static str, ca: &str) -> Result<String> {
    let config = ClientConfig::builder_with_provider(net::crypto(&[kx_group::X25519]))
        .with_safe_default_protocol_versions()?
        .with_root_certificates(net::parse_roots(ca).context("the CA's file")?)
        .with_no_client_auth();
    let session = ClientConnection::new(config.into(), host.try_into()?)?;
    ask(StreamOwned::new(session, connect(address, 443)?), method, host)
}

fn ask(mut stream: impl Read + Write, method: &str, host: &str) -> Result<String> {
    let request = format!("{method} / HTTP/1.1\r\nhost: {host}\r\nconnection: close\r\n\r\n");
    stream.write_all(request.as_bytes())?;
    std::io::read_to_string(stream.take(8 << 10)).context("there was no answer")
}

fn status_line(answer: &str) -> &str {
    answer.lines().next().unwrap_or_default()
}
