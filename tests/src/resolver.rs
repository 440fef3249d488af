//! A resolver that remembers every query.

use crate::address;
use hickory_proto::{
    op::{Message, ResponseCode},
    rr::{RData, Record, RecordType, rdata},
};
use std::{
    collections::HashMap,
    net::{Ipv4Addr, TcpListener, UdpSocket},
    sync::{Arc, Mutex},
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// Names under `.test` lead to the origin unless they are set otherwise. Others do not exist.
#[derive(Clone, Default)]
pub struct Resolver(Arc<Mutex<State>>);

#[derive(Clone)]
pub enum Zone {
    Addresses(Vec<Ipv4Addr>),
    /// The first address once and the second from then on, neither to be cached.
    Rebinding(Ipv4Addr, Ipv4Addr),
    Failing,
    Silent,
}

#[derive(Default)]
struct State {
    zones: HashMap<String, Zone>,
    queries: Vec<Message>,
}

impl Resolver {
    pub fn set(&self, name: &str, zone: Zone) {
        self.0.lock().unwrap().zones.insert(format!("{name}."), zone);
    }

    pub fn point(&self, name: &str, address: Ipv4Addr) {
        self.set(name, Zone::Addresses(vec![address]));
    }

    pub fn queries(&self) -> Vec<Message> {
        self.0.lock().unwrap().queries.clone()
    }

    /// Each query as `NAME. TYPE`.
    pub fn questions(&self) -> Vec<String> {
        self.queries()
            .iter()
            .map(|query| {
                format!("{} {}", query.queries[0].name.to_ascii(), query.queries[0].query_type)
            })
            .collect()
    }

    pub(crate) fn listen(&self, ip: Ipv4Addr) {
        let (udp, tcp) = (UdpSocket::bind((ip, 53)).unwrap(), TcpListener::bind((ip, 53)).unwrap());
        udp.set_nonblocking(true).and(tcp.set_nonblocking(true)).unwrap();
        let (udp, resolver) = (tokio::net::UdpSocket::from_std(udp).unwrap(), self.clone());
        tokio::spawn(async move {
            let mut packet = [0; 4096];
            while let Ok((length, client)) = udp.recv_from(&mut packet).await {
                if let Some(reply) = resolver.reply(&packet[..length]) {
                    let reply = if reply.answers.len() > 20 { reply.truncate() } else { reply };
                    udp.send_to(&reply.to_vec().unwrap(), client).await.unwrap();
                }
            }
        });
        let (tcp, resolver) = (tokio::net::TcpListener::from_std(tcp).unwrap(), self.clone());
        tokio::spawn(async move {
            while let Ok((stream, _)) = tcp.accept().await {
                tokio::spawn(resolver.clone().converse(stream));
            }
        });
    }

    async fn converse(self, mut stream: tokio::net::TcpStream) -> std::io::Result<()> {
        loop {
            let mut query = vec![0; stream.read_u16().await?.into()];
            stream.read_exact(&mut query).await?;
            if let Some(reply) = self.reply(&query).map(|reply| reply.to_vec().unwrap()) {
                stream.write_u16(reply.len() as u16).await?;
                stream.write_all(&reply).await?;
            }
        }
    }

    fn reply(&self, packet: &[u8]) -> Option<Message> {
        let (request, mut state) = (Message::from_vec(packet).ok()?, self.0.lock().unwrap());
        state.queries.push(request.clone());
        let query = request.queries[0].clone();
        let name = query.name.to_lowercase().to_ascii();
        let mut reply = Message::response(request.id, request.op_code);
        reply.metadata.recursion_available = true;
        reply.add_query(query.clone());
        let default = name.ends_with(".test.").then(|| Zone::Addresses(vec![address::ORIGIN]));
        let (addresses, ttl) = match state.zones.get(&name).cloned().or(default) {
            Some(Zone::Addresses(addresses)) => (addresses, 300),
            Some(Zone::Rebinding(now, later)) => {
                state.zones.insert(name, Zone::Rebinding(later, later));
                (vec![now], 0)
            }
            Some(Zone::Silent) => return None,
            zone => {
                reply.metadata.response_code =
                    if zone.is_some() { ResponseCode::ServFail } else { ResponseCode::NXDomain };
                return Some(reply);
            }
        };
        let data = match query.query_type {
            RecordType::A => addresses.into_iter().map(|ip| RData::A(ip.into())).collect(),
            RecordType::AAAA if addresses == [address::ORIGIN] => {
                vec![RData::AAAA(address::ORIGIN_V6.into())]
            }
            RecordType::TXT => {
                vec![RData::TXT(
                    rdata::TXT::try_new([b"from the world".to_vec()].into_iter()).unwrap(),
                )]
            }
            _ => Vec::new(),
        };
        reply.add_answers(
            data.into_iter().map(|data| Record::from_rdata(query.name.clone(), ttl, data)),
        );
        Some(reply)
    }
}
