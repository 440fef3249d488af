//! What h2load sends.

pub const DOWNLOAD_BYTES: u64 = 128 << 20;

pub struct Workload {
    pub name: &'static str,
    pub unit: &'static str,
    /// Turns seconds a request into the unit.
    pub scale: f64,
    pub requests: u64,
    pub connections: u64,
    pub is_http2: bool,
    pub arguments: &'static str,
    pub path: &'static str,
}

const SMALL: Workload = Workload {
    name: "HTTP/1.1 keep-alive, 1 KiB, 64 connections",
    unit: "µs a request",
    scale: 1e6,
    requests: 64_000,
    connections: 64,
    is_http2: false,
    arguments: "",
    path: "/small",
};

pub const WORKLOADS: [Workload; 5] = [
    SMALL,
    Workload {
        name: "HTTP/2, 1 KiB, 8 × 16 streams",
        connections: 8,
        is_http2: true,
        arguments: "-m 16",
        ..SMALL
    },
    Workload {
        name: "A new TLS connection for each request",
        requests: 1600,
        connections: 8,
        arguments: "-H 'connection: close'",
        ..SMALL
    },
    Workload {
        name: "Download",
        unit: "s a GiB",
        scale: ((1 << 30) / DOWNLOAD_BYTES) as f64,
        requests: 8,
        connections: 1,
        path: "/large",
        ..SMALL
    },
    Workload {
        name: "POST of 256 KiB",
        requests: 2400,
        connections: 8,
        arguments: "-d upload.json",
        path: "/upload",
        ..SMALL
    },
];
