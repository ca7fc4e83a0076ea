//! Batches of video clips and labels from a database. A [`VideoDecoder`] from outside turns files into frames.

use std::sync::OnceLock;

use demitasse_proto::{Message, TensorProto, TensorProtos, string_from_bytes};
use demitasse_runtime::{Arguments, Error, Registry, Result, WorkspaceCall, ensure, fail};
use demitasse_tensor::{DType, Tensor};
use rand::Rng;
use rand::seq::IndexedRandom;

use super::feed_all;
use super::reader::{Record, Records};

/// The statistics of red, green and blue that Caffe2 built in, and that its video models were trained with.
const MEANS: [f32; 3] = [110.201, 100.64, 95.9966];
const DEVIATIONS: [f32; 3] = [58.1489, 56.4701, 55.3324];

/// The values of `decode_type`.
const RANDOM_START: usize = 0;
const EVEN_STARTS: usize = 1;
const GIVEN_START: usize = 2;

/// The values of `video_res_type`.
const GIVEN_SIZE: usize = 0;
const GIVEN_SHORT_EDGE: usize = 1;
const OWN_SIZE: usize = 2;

/// A video of a record.
pub struct Video {
    /// The record's database and key, for an error.
    pub place: String,
    /// The file's content, or its path if `is_path`.
    pub bytes: Vec<u8>,
    #[allow(missing_docs)]
    pub is_path: bool,
}

/// Some frames of a video, at some size.
pub struct FrameRequest<'a> {
    #[allow(missing_docs)]
    pub video: &'a Video,
    /// They ascend, and none is repeated.
    pub numbers: Vec<usize>,
    /// The height and the width.
    pub size: [usize; 2],
}

/// Decodes the videos of a batch, on up to `threads` threads.
pub trait VideoDecoder: Send + Sync {
    /// The number of frames, the height and the width of each video.
    fn measure(&self, videos: &[&Video], threads: usize) -> Result<Vec<[usize; 3]>>;
    /// For each request, uint8 `[frames, height, width, 3]` with red first.
    fn decode(&self, requests: &[FrameRequest<'_>], threads: usize) -> Result<Vec<Tensor>>;
}

static DECODER: OnceLock<&'static dyn VideoDecoder> = OnceLock::new();

/// Sets the decoder of this process, once.
pub fn install_video_decoder(decoder: &'static dyn VideoDecoder) {
    DECODER.get_or_init(|| decoder);
}

#[derive(Arguments)]
struct VideoInput {
    /// The number of videos. Each gives `clip_per_video` times `crop_per_clip` rows.
    batch_size: usize,
    #[flatten]
    records: Records,
    #[default(false)]
    use_local_file: bool,
    #[default(4)]
    num_decode_threads: usize,
    #[default(0)]
    decode_type: usize,
    #[default(1)]
    clip_per_video: usize,
    clip_start_positions: Vec<usize>,
    #[default(0)]
    length_rgb: usize,
    #[default(1)]
    sampling_rate_rgb: usize,
    /// If positive, each row draws its step between frames from 1 to this.
    #[default(0)]
    random_sampling_rate: usize,
    #[default(0)]
    video_res_type: usize,
    #[default(0)]
    scale_h: usize,
    #[default(0)]
    scale_w: usize,
    #[default(0)]
    short_edge: usize,
    /// Short edges to draw from.
    jitter_scales: Vec<usize>,
    crop_size: usize,
    #[default(true)]
    random_crop: bool,
    #[default(1)]
    crop_per_clip: usize,
    #[default(true)]
    random_mirror: bool,
    #[default(false)]
    do_multi_label: bool,
    #[default(0)]
    num_of_class: usize,
    #[default(false)]
    get_video_id: bool,
    #[default(false)]
    get_start_frame: bool,
    #[default(true)]
    get_rgb: bool,
    #[default(false)]
    get_optical_flow: bool,
    #[default(false)]
    image_as_input: bool,
}

/// What a record holds.
struct Example {
    video: Video,
    /// One class, or a zero or a one for each class.
    label: Vec<i32>,
    start: i32,
    id: i64,
}

/// One row of the batch: the frames that it takes, and the square that it cuts from each.
struct Cut {
    frames: Vec<usize>,
    top: usize,
    left: usize,
    is_mirrored: bool,
}

fn first<T: Copy>(values: Option<&Vec<T>>, what: &str) -> Result<T> {
    values.and_then(|values| values.first()).copied().ok_or_else(|| Error::new(format!("it lacks {what}")))
}

impl VideoInput {
    fn check(&self, outputs: usize) -> Result<()> {
        if self.get_optical_flow || !self.get_rgb || self.image_as_input {
            let error = Error::unsupported("only RGB clips of videos are supported, not optical flow or still images");
            return Err(error.help("compute those with OpenCV, and feed them through data_workers"));
        }
        let counts = [
            ("batch_size", self.batch_size),
            ("clip_per_video", self.clip_per_video),
            ("crop_per_clip", self.crop_per_clip),
            ("crop_size", self.crop_size),
            ("length_rgb", self.length_rgb),
            ("sampling_rate_rgb", self.sampling_rate_rgb),
        ];
        for (name, count) in counts {
            ensure!((1..=1 << 16).contains(&count), "{name} is {count}, but must be 1 to 65536");
        }
        let decode_type = self.decode_type;
        ensure!(decode_type <= GIVEN_START, "decode_type is {decode_type}, but must be 0 to 2");
        ensure!(self.clip_per_video == 1 || decode_type == EVEN_STARTS, "several clips of a video need decode_type=1");
        ensure!(!self.get_start_frame || decode_type == GIVEN_START, "get_start_frame needs decode_type=2");
        ensure!(self.crop_per_clip == 1 || !self.random_crop, "several crops of a clip need random_crop=False");
        let wanted = 2 + usize::from(self.get_video_id) + usize::from(self.get_start_frame);
        ensure!(outputs == wanted, "there are {outputs} outputs, but its arguments ask for {wanted}");
        Ok(())
    }

    fn label(&self, proto: Option<&TensorProto>) -> Result<Vec<i32>> {
        let classes = proto.map(|proto| &proto.int32_data);
        if !self.do_multi_label {
            return Ok(vec![first(classes, "an int32 label")?]);
        }
        let count = self.num_of_class;
        let mut present = Tensor::zeros(DType::I32, &[count])?.to_vec()?;
        for &class in classes.into_iter().flatten() {
            let slot = usize::try_from(class).ok().and_then(|class| present.get_mut(class));
            *slot.ok_or_else(|| Error::new(format!("a label is {class}, but num_of_class is {count}")))? = 1;
        }
        Ok(present)
    }

    /// A record holds the video, the label, the first frame if `decode_type` needs it, and the video's number.
    fn parse(&self, record: &Record) -> Result<Example> {
        let mut protos = TensorProtos::decode(&record.value)?.protos.into_iter();
        let file = protos.next().and_then(|video| video.string_data.into_iter().next().or(video.byte_data));
        let Some(bytes) = file else { fail!("its first tensor holds no file or path") };
        let label = self.label(protos.next().as_ref())?;
        let start = match self.decode_type {
            GIVEN_START => first(protos.next().map(|proto| proto.int32_data).as_ref(), "an int32 start frame")?,
            _ => 0,
        };
        let id = match self.get_video_id {
            true => first(protos.next().map(|proto| proto.int64_data).as_ref(), "an int64 video id")?,
            false => 0,
        };
        let place = match self.use_local_file {
            true => format!("{} ({})", record.place, string_from_bytes(&bytes)),
            false => record.place.clone(),
        };
        Ok(Example { video: Video { place, bytes, is_path: self.use_local_file }, label, start, id })
    }

    /// The height and the width that the frames are scaled to.
    fn scaled_size(&self, own: [usize; 2], random: &mut impl Rng) -> Result<[usize; 2]> {
        let size = match self.video_res_type {
            GIVEN_SIZE => [self.scale_h, self.scale_w],
            GIVEN_SHORT_EDGE => {
                let edge = *self.jitter_scales.choose(random).unwrap_or(&self.short_edge);
                let ratio = edge as f64 / own[0].min(own[1]) as f64;
                own.map(|side| (side as f64 * ratio).round() as usize)
            }
            OWN_SIZE => own,
            other => fail!("video_res_type is {other}, but must be 0 to 2"),
        };
        let side = self.crop_size;
        ensure!(size[0].min(size[1]) >= side, "the scaled frames are {size:?}, too small to crop {side} x {side}");
        Ok(size)
    }

    /// The first frame of each clip of a video.
    fn starts(&self, example: &Example, frame_count: usize, random: &mut impl Rng) -> Result<Vec<usize>> {
        let step = self.sampling_rate_rgb.max(self.random_sampling_rate);
        let span = (self.length_rgb - 1).saturating_mul(step).saturating_add(1);
        let Some(last) = frame_count.checked_sub(span) else {
            fail!("the video has {frame_count} frames, but a clip spans {span}");
        };
        let starts = match self.decode_type {
            _ if !self.clip_start_positions.is_empty() => self.clip_start_positions.clone(),
            RANDOM_START => vec![random.random_range(0..=last)],
            EVEN_STARTS => spread(last, self.clip_per_video),
            _ => vec![usize::try_from(example.start).map_err(|_| Error::new("its start frame is negative"))?],
        };
        if let Some(start) = starts.iter().find(|&&start| start > last) {
            fail!("a clip spans {span} frames from frame {start}, but the video has {frame_count}");
        }
        Ok(starts)
    }

    /// The top and the left of each crop of a clip. Several crops are spread along the longer side.
    fn corners(&self, [height, width]: [usize; 2], random: &mut impl Rng) -> Vec<[usize; 2]> {
        let [down, across] = [height - self.crop_size, width - self.crop_size];
        match self.crop_per_clip {
            1 if self.random_crop => vec![[random.random_range(0..=down), random.random_range(0..=across)]],
            1 => vec![[down / 2, across / 2]],
            count if height < width => spread(across, count).into_iter().map(|left| [down / 2, left]).collect(),
            count => spread(down, count).into_iter().map(|top| [top, across / 2]).collect(),
        }
    }

    /// Makes all random choices for one video.
    fn plan<'a>(
        &self,
        example: &'a Example,
        [frame_count, height, width]: [usize; 3],
        random: &mut impl Rng,
    ) -> Result<(FrameRequest<'a>, Vec<Cut>)> {
        let size = self.scaled_size([height, width], random)?;
        let mut cuts = Vec::new();
        for start in self.starts(example, frame_count, random)? {
            for [top, left] in self.corners(size, random) {
                let step = match self.random_sampling_rate {
                    0 => self.sampling_rate_rgb,
                    most => random.random_range(1..=most),
                };
                let frames = (start..).step_by(step).take(self.length_rgb).collect();
                cuts.push(Cut { frames, top, left, is_mirrored: self.random_mirror && random.random() });
            }
        }
        let mut numbers: Vec<_> = cuts.iter().flat_map(|cut| cut.frames.iter().copied()).collect();
        numbers.sort_unstable();
        numbers.dedup();
        Ok((FrameRequest { video: &example.video, numbers, size }, cuts))
    }

    /// Writes one row of the batch, `[3, frames, side, side]`, from the pixels of the requested frames.
    fn normalise(&self, cut: &Cut, request: &FrameRequest<'_>, pixels: &[[u8; 3]], clip: &mut [f32]) {
        let side = self.crop_size;
        let [height, width] = request.size;
        for (line, values) in clip.chunks_exact_mut(side).enumerate() {
            let colour = line / side / self.length_rgb;
            let number = cut.frames[line / side % self.length_rgb];
            let frame = request.numbers.partition_point(|&other| other < number);
            let source = &pixels[(frame * height + cut.top + line % side) * width + cut.left..][..side];
            for (value, pixel) in values.iter_mut().zip(source) {
                *value = (f32::from(pixel[colour]) - MEANS[colour]) / DEVIATIONS[colour];
            }
            if cut.is_mirrored {
                values.reverse();
            }
        }
    }

    fn run(&self, call: &WorkspaceCall<'_>) -> Result<()> {
        self.check(call.outputs.len())?;
        let decoder = DECODER.get().ok_or_else(|| Error::unsupported("videos can be decoded only from Python"))?;
        let parse = |record: &Record| self.parse(record).map_err(|error| error.within(&record.place));
        let examples = self.records.take(call, self.batch_size)?.iter().map(parse).collect::<Result<Vec<_>>>()?;
        let videos: Vec<_> = examples.iter().map(|example| &example.video).collect();
        let mut requests = Vec::new();
        let mut rows = Vec::new();
        for (example, measures) in examples.iter().zip(decoder.measure(&videos, self.num_decode_threads)?) {
            let planned = self.plan(example, measures, &mut call.random());
            let (request, cuts) = planned.map_err(|error| error.within(&example.video.place))?;
            rows.extend(cuts.into_iter().map(|cut| (requests.len(), cut)));
            requests.push(request);
        }

        let frames = decoder.decode(&requests, self.num_decode_threads)?;
        let mut clips = Tensor::zeros(DType::F32, &[rows.len(), 3, self.length_rgb, self.crop_size, self.crop_size])?;
        let clip_length = clips.len() / rows.len();
        for (clip, (video, cut)) in clips.as_mut_slice()?.chunks_exact_mut(clip_length).zip(&rows) {
            self.normalise(cut, &requests[*video], frames[*video].as_slice()?.as_chunks().0, clip);
        }

        let of_rows = || rows.iter().map(|(video, _)| &examples[*video]);
        let labels: Vec<_> = of_rows().flat_map(|example| example.label.iter().copied()).collect();
        let label_shape = if self.do_multi_label { vec![rows.len(), self.num_of_class] } else { vec![rows.len()] };
        let ids = self.get_video_id.then(|| Tensor::vector(&Vec::from_iter(of_rows().map(|example| example.id))));
        let starts =
            self.get_start_frame.then(|| Tensor::vector(&Vec::from_iter(of_rows().map(|example| example.start))));
        feed_all(call.outputs, [clips, Tensor::from_slice(&label_shape, &labels)?].into_iter().chain(ids).chain(starts))
    }
}

/// `count` evenly spaced positions from zero to `last`.
fn spread(last: usize, count: usize) -> Vec<usize> {
    (0..count).map(|position| position * last / (count - 1).max(1)).collect()
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<VideoInput>(
        "The next batch of video clips, scaled, cropped and normalised, as NCTHW with red first.",
    )
    .inputs("reader?")
    .outputs("clips, labels, more?...")
    .needs_trust()
    .no_gradient()
    .run_in_workspace(VideoInput::run);
}
