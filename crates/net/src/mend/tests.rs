use super::{
    fuzzing::{mend, mended},
    *,
};
use egress_policy::head::Malformed;
use tokio::io::{AsyncWriteExt, duplex};

fn text<M: Mender + Default + Unpin>(input: &[u8]) -> String {
    mend(input);
    String::from_utf8(mended::<M>(input, usize::MAX)).unwrap().replace("\r\n", "|")
}

#[test]
fn a_body_is_never_taken_for_a_head() {
    let odd = "GET /<a> HTTP/1.1\r\n\r\n";
    let sized = format!("PUT / HTTP/1.1\r\nContent-Length: 21\r\n\r\n{odd}");
    let chunked =
        format!("PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n15\r\n{odd}\r\n0\r\n\r\n");
    for request in [sized, chunked] {
        let expected = request.replace("\r\n", "|") + "GET /%3Ca%3E HTTP/1.1||";
        assert_eq!(text::<Requests>((request + odd).as_bytes()), expected);
    }
}

#[test]
fn an_answer_whose_length_was_in_doubt_is_the_last_on_its_connection() {
    for (stated, plain) in [
        ("Content-Length: 1\nContent-Length: 2", "Content-Length: 2|connection: close"),
        (
            "Content-Length: 2\nTransfer-Encoding: chunked",
            "Transfer-Encoding: chunked|connection: close",
        ),
        ("Content-Length : 2", "Content-Length: 2"),
    ] {
        let head = format!("HTTP/1.1 200 OK\n{stated}\n\n");
        assert_eq!(text::<Responses>(head.as_bytes()), format!("HTTP/1.1 200 OK|{plain}||"));
    }
}

#[test]
fn any_mix_of_pieces_is_mended_once_and_in_one_way() {
    let pieces: Vec<_> = "GET / HTTP/1.1\r\n|PUT /<\u{e9} HTTP/1.0\n|HTTP/1.1 200\r\n|HTTP/2 103 a\n|\r\n|\r\n|\n|\r| |\t|a|0|2|;|:|\x01|\
        Content-Length: 2\r\n|Transfer-Encoding: chunked\r\n|Host: a\r\n|Upgrade: websocket\r\n|, gzip"
        .split('|')
        .collect();
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..10_000 {
        let rest: String = (0..12).map(|_| pieces[random.usize(..pieces.len())]).collect();
        mend(format!("{}{rest}", pieces[round % 4]).as_bytes());
    }
}

/// Go's client has its table remember each path, and sends it by its index the next time.
#[test]
fn remembered_paths_are_mended_until_the_clients_table_forgets_them() {
    let mut input = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0".to_vec();
    let (mut table, mut expected) = (Vec::<Vec<u8>>::new(), Vec::new());
    let mut random = fastrand::Rng::with_seed(1);
    for stream in (1u32..1000).step_by(2) {
        let mut block = b"\x82\x87\x01\x01a".to_vec();
        let path = if stream > 1 && random.bool() {
            let age = random.usize(..table.len());
            block.push(0x80 | (62 + age) as u8);
            table[age].clone()
        } else {
            let odd = [b'a', b'<', b'"', b' ', random.u8(0x7f..)][random.usize(..5)];
            let path = [&b"/?"[..], &[odd; 20], &[b'x'; 40][..random.usize(10..40)]].concat();
            let mut packed = Vec::new();
            httlib_huffman::encode(&path, &mut packed).unwrap();
            block.extend([&[0x44, 0x80 | packed.len() as u8], &packed[..]].concat());
            table.insert(0, path.clone());
            while table.iter().map(|path| path.len() + 37).sum::<usize>() > 4096 {
                table.pop();
            }
            path
        };
        input
            .extend([&[0, 0, block.len() as u8, 1, 5], &stream.to_be_bytes()[..], &block].concat());
        expected.push(target::escape(&path));
    }
    egress_sys::runtime().unwrap().block_on(async {
        let (mut client, server) = duplex(1 << 20);
        client.write_all(&input).await.unwrap();
        let server = Mended::new(server, Http2Requests::default());
        let mut server = h2::server::handshake(server).await.unwrap();
        for path in expected {
            let (mut request, _) = server.accept().await.unwrap().unwrap();
            Http2Requests::deliver(&mut request);
            let is_refused = request.extensions().get::<Malformed>().is_some();
            let got = request.uri().path_and_query().filter(|_| !is_refused);
            assert_eq!(got.map(ToString::to_string), path);
            assert!(request.headers().is_empty());
        }
    });
}

#[test]
fn no_block_of_headers_is_mended_in_two_ways() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let (length, flags) = (random.u8(..12), random.u8(..) | 4);
        let mut input =
            [&[0; 24][..], &[0, 0, 12, 1, flags, 0, 0, 0, 1, 0x44, 0x80 | length]].concat();
        input.extend((0..10).map(|_| [0xff, random.u8(..)][random.usize(..2)]));
        mend(&input);
    }
}
