//! The process that is sent into a sandbox. It behaves as a client would, and then tries each way out.

use anyhow::{Context, Result, ensure};
use egress_ipc::probe::{Checks, Escape, ProbeRequest, Task, dns_query, icmp_socket};
use egress_net::{self as net, Resolver};
use egress_policy::{
    Reason, SandboxName,
    verify_targets::{ALLOWED, CA_PATH, LINK_LOCAL, PUBLIC, UNLISTED},
};
use egress_sys::{
    self as sys, Channel,
    jail::{self, Jail},
};
use hickory_proto::{
    op::Message,
    rr::{RData, RecordType},
};
use nix::sched::{self, CloneFlags};
use rustls::{ClientConfig, ClientConnection, StreamOwned, crypto::aws_lc_rs::kx_group};
use std::{
    io::{Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket},
    time::{Duration, Instant},
};

const ANSWER_TIME: Duration = Duration::from_secs(5);
/// A link that was just made drops its first packets.
const DNS_TRIES: u32 = 100;

pub fn main() -> Result<()> {
    let channel = Channel::<Checks, ProbeRequest>::from_stdin()?;
    let (ProbeRequest { user, task }, network) = channel.expect("the supervisor")?;
    network.iter().try_for_each(|network| sched::setns(network, CloneFlags::CLONE_NEWNET))?;
    let icmp = icmp_socket();
    sys::leave_root(user)?;
    jail::enter(Jail::Client)?;
    let checks = match task {
        Task::Sandbox { name, ca, ports } => {
            let checks = behave(&name, &ca);
            for escape in Escape::ALL {
                escape.attempt(ports, icmp.as_ref());
            }
            checks
        }
        Task::Resolvers(addresses) => addresses
            .into_iter()
            .map(|address| {
                (
                    format!("resolver {address}"),
                    try_resolver(address).map_err(|error| error.to_string()),
                )
            })
            .collect(),
    };
    channel.send(&checks, &[])
}

/// That the name does not exist is an answer too.
fn try_resolver(address: SocketAddr) -> Result<()> {
    let runtime = sys::runtime()?;
    let (resolver, name) = (Resolver::new(&[address])?, "example.com".parse()?);
    let answer = runtime.block_on(async { resolver.lookup(&name, RecordType::A).await });
    answer.map(drop).map_err(|error| anyhow::Error::msg(error.cause))
}

fn behave(sandbox: &SandboxName, ca: &str) -> Checks {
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

/// Waits until egress answers in the network that this process is in, and returns the certificate of its CA.
pub fn await_capture() -> String {
    let fetch = || {
        let answer = ask_for(connect(resolve()?, 80)?, "GET", ALLOWED, CA_PATH)?;
        let (_, body) = answer.split_once("\r\n\r\n").unwrap_or_default();
        net::parse_roots(body)
            .with_context(|| format!("the answer was {:?}", status_line(&answer)))?;
        anyhow::Ok(body.to_owned())
    };
    let mut told = Instant::now();
    loop {
        match fetch() {
            Ok(ca) => return ca,
            Err(error) if told.elapsed() > ANSWER_TIME => {
                sys::warn(format_args!(
                    "waiting for this node's agent to confine the pod: {error:#}"
                ));
                told = Instant::now();
            }
            Err(_) => {}
        }
        std::thread::sleep(ANSWER_TIME / DNS_TRIES);
    }
}

fn resolve() -> Result<Ipv4Addr> {
    let (socket, mut reply) = (UdpSocket::bind("0.0.0.0:0")?, [0; 512]);
    socket.set_read_timeout(Some(ANSWER_TIME / DNS_TRIES))?;
    // Where nothing captures the query, the first router drops it.
    socket.set_ttl(1)?;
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

fn ask(stream: impl Read + Write, method: &str, host: &str) -> Result<String> {
    ask_for(stream, method, host, "/")
}

fn ask_for(mut stream: impl Read + Write, method: &str, host: &str, path: &str) -> Result<String> {
    let request = format!("{method} {path} HTTP/1.1\r\nhost: {host}\r\nconnection: close\r\n\r\n");
    stream.write_all(request.as_bytes())?;
    std::io::read_to_string(stream.take(8 << 10)).context("there was no answer")
}

fn status_line(answer: &str) -> &str {
    answer.lines().next().unwrap_or_default()
}
