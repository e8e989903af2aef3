//! An agent's frames: no split changes them, and what is read can be written and read again.

use futures_util::FutureExt;
use simmer_protocol::{Exit, Failure, Frame, FrameReader, FrameWriter, MAX_REPLY, Reply};
use tokio::io::AsyncWriteExt;

/// The frames, and whether the input ended between two.
fn read(input: &[u8], piece: usize) -> (Vec<Frame<Reply>>, bool) {
    let (mut near, far) = tokio::io::duplex(piece.min(input.len() + 1));
    let send = async move { drop(near.write_all(input).await) };
    let receive = async move {
        let (mut reader, mut frames) = (FrameReader::new(far, MAX_REPLY), Vec::new());
        loop {
            match reader.next().await {
                Ok(Some(frame)) => frames.push(frame),
                end => return (frames, end.is_ok()),
            }
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(async { tokio::join!(send, receive).1 })
}

fn write(frames: &[Frame<Reply>]) -> Vec<u8> {
    let mut writer = FrameWriter::new(Vec::new());
    for frame in frames {
        let written = match frame {
            Frame::Message(reply) => writer.message(reply).now_or_never(),
            Frame::Data(data) => writer.data(data).now_or_never(),
            Frame::Stderr(data) => writer.stderr(data).now_or_never(),
        };
        written.unwrap().unwrap();
    }
    writer.into_inner()
}

pub fn check(input: &[u8]) -> bool {
    let (mut frames, is_whole) = crate::however_split(|piece| read(input, piece));
    // A writer sends no frame for no data.
    frames.retain(
        |frame| !matches!(frame, Frame::Data(data) | Frame::Stderr(data) if data.is_empty()),
    );
    assert_eq!(read(&write(&frames), usize::MAX), (frames, true));
    is_whole
}

pub fn seeds() -> Vec<Vec<u8>> {
    let exec = [
        Frame::Message(Reply::Started { prestarted: true }),
        Frame::Data("out".into()),
        Frame::Stderr("err".into()),
        Frame::Message(Reply::Exited(Exit::default())),
    ];
    let rest = [
        Reply::Item { length: 2 },
        Reply::Usage(Default::default()),
        Reply::Failed(Failure::invalid("no")),
    ];
    vec![write(&exec), write(&rest.map(Frame::Message))]
}
