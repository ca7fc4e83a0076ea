//! Turns the command line's files and shapes into a model's inputs.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use clap::Args;
use demitasse_formats::{Content, Picture, read_npy, read_npz};
use demitasse_runtime::{Error, Result, ensure};
use demitasse_tensor::{DType, Dim, Tensor};

use super::pictures::Preprocessing;
use crate::loader::file_error;
use crate::{Model, Port};

/// The sizes that image networks are built for, the commonest first.
const USUAL_SIZES: [usize; 10] = [224, 227, 299, 256, 128, 112, 96, 64, 32, 28];

#[derive(Args)]
pub(super) struct InputOptions {
    /// Feed a file to the blob of that name; may be repeated
    #[arg(long = "input", value_name = "NAME=FILE", value_parser = parse_named_file)]
    named: Vec<(String, PathBuf)>,
    /// Feed made-up values of this shape, such as 1x128, to the next input and to all that share its named sizes.
    /// NAME is one input, or one named size, as in batch=4; may be repeated
    #[arg(long = "shape", value_name = "[NAME=]SHAPE", value_parser = parse_shape)]
    shapes: Vec<(Option<String>, Vec<usize>)>,
    #[command(flatten)]
    pub preprocessing: Preprocessing,
}

fn parse_named_file(text: &str) -> Result<(String, PathBuf), &'static str> {
    text.split_once('=').map(|(name, file)| (name.into(), file.into())).ok_or("write it as NAME=FILE")
}

fn parse_shape(text: &str) -> Result<(Option<String>, Vec<usize>), &'static str> {
    let (name, shape) = text.rsplit_once('=').map_or((None, text), |(name, shape)| (Some(name.into()), shape));
    let sizes = shape.split(['x', ',']).map(|size| size.trim().parse()).collect::<Result<_, _>>();
    Ok((name, sizes.map_err(|_| "write it as 1x3x224x224")?))
}

/// The inputs of one run.
#[derive(Default)]
pub(super) struct Feeds {
    tensors: Vec<(String, Tensor)>,
    /// The last image among them, as the model sees it.
    pub picture: Option<Picture>,
    /// The values of the sizes that an ONNX file names, such as `batch`, as far as the inputs and options tell them.
    sizes: HashMap<Dim, usize>,
}

impl Feeds {
    pub fn borrowed(&self) -> Vec<(&str, Tensor)> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor.clone())).collect()
    }

    /// The model's inputs that have no value yet, but for `im_info`, which is worked out.
    pub fn open<'m>(&self, model: &'m Model) -> Vec<&'m Port> {
        model.inputs().iter().filter(|port| !self.has(&port.name) && image_info(model) != Some(&port.name)).collect()
    }

    fn has(&self, name: &str) -> bool {
        self.tensors.iter().any(|(fed, _)| fed == name)
    }

    /// Gives a detector each image's height and width. The scale is 1, so its boxes are in the pixels that it was fed.
    fn describe_images(&mut self, model: &Model) -> Result<()> {
        let images = self.tensors.iter().find_map(|(_, tensor)| <[usize; 4]>::try_from(tensor.shape()).ok());
        if let (Some(name), Some([batch, a, b, c])) = (image_info(model).filter(|name| !self.has(name)), images) {
            let [height, width] = if c <= 4 && a > 4 { [a, b] } else { [b, c] };
            let rows = [height as f32, width as f32, 1.0].repeat(batch);
            self.tensors.push((name.clone(), Tensor::from_slice(&[batch, 3], &rows)?));
        }
        Ok(())
    }

    /// Adds an input, to the first open one if it has no name.
    fn add(
        &mut self,
        model: &Model,
        name: Option<&str>,
        make: impl FnOnce(&mut Self, &str) -> Result<Tensor>,
    ) -> Result<()> {
        let open = self.open(model).first().map(|port| port.name.as_str());
        let name = name
            .or(open)
            .ok_or_else(|| Error::new(format!("more inputs are given than the model's {}", model.inputs().len())))?;
        let tensor = make(self, name)?;
        let declared = model.0.declared_dims(name).unwrap_or_default();
        for (&dim, &size) in declared.iter().zip(tensor.shape()).filter(|(dim, _)| dim.is_symbolic()) {
            self.sizes.entry(dim).or_insert(size);
        }
        // NumPy makes float64 unless told otherwise, and hardly any net takes it.
        let narrows =
            tensor.dtype() == DType::F64 && port(model, name).is_none_or(|port| port.dtype != Some(DType::F64));
        self.tensors.push((name.into(), if narrows { tensor.cast(DType::F32)? } else { tensor }));
        Ok(())
    }

    /// The sizes of an input, with those filled in whose names have values by now.
    fn known_sizes(&self, model: &Model, port: &Port) -> Option<Vec<Option<usize>>> {
        let mut sizes = port.shape.clone()?;
        for (size, dim) in sizes.iter_mut().zip(model.0.declared_dims(&port.name).unwrap_or_default()) {
            *size = size.or(self.sizes.get(dim).copied());
        }
        Some(sizes)
    }

    /// Gives made-up values to each open input that has named sizes, if all its sizes are known by now.
    fn share_sizes(&mut self, model: &Model) -> Result<()> {
        for port in self.open(model) {
            let has_names = port.shape.iter().flatten().any(Option::is_none);
            let shape = self.known_sizes(model, port).and_then(|sizes| sizes.into_iter().collect::<Option<Vec<_>>>());
            if has_names && let Some(shape) = shape {
                self.add(model, Some(&port.name), |_, name| invented(model, name, &shape))?;
            }
        }
        Ok(())
    }

    /// The outputs that the model would give if this input had this shape.
    pub fn outputs_with(&self, model: &Model, name: &str, shape: &[usize]) -> Option<Vec<Port>> {
        let mut feeds = self.borrowed();
        feeds.push((
            name,
            Tensor::zeros(port(model, name).and_then(|port| port.dtype).unwrap_or(DType::F32), shape).ok()?,
        ));
        model.0.analyze(&feeds).ok().map(|(outputs, _)| outputs)
    }

    /// The first usual size at which the model takes `shape(size)` for this input.
    pub fn usual_size(&self, model: &Model, name: &str, shape: impl Fn(usize) -> Vec<usize>) -> usize {
        USUAL_SIZES
            .into_iter()
            .find(|&size| self.outputs_with(model, name, &shape(size)).is_some())
            .unwrap_or(USUAL_SIZES[0])
    }

    /// Gives each open input made-up values, at a batch of one and a usual image size.
    pub fn invent_the_rest(&mut self, model: &Model) -> Result<()> {
        for port in self.open(model) {
            let image = image_info(model).map(|_| vec![None, Some(3), None, None]);
            let sizes = self.known_sizes(model, port).or(image).ok_or_else(|| {
                Error::new(format!("the net does not tell the shape of {:?}", port.name))
                    .help("give it with --shape, or give a file")
            })?;
            let shape = |free: usize| -> Vec<usize> {
                sizes.iter().enumerate().map(|(axis, size)| size.unwrap_or(if axis == 0 { 1 } else { free })).collect()
            };
            self.add(model, Some(&port.name), |feeds, name| {
                invented(model, name, &shape(feeds.usual_size(model, name, shape)))
            })?;
        }
        self.describe_images(model)
    }
}

/// The input by which Detectron's nets learn the size of their images.
pub(super) fn image_info(model: &Model) -> Option<&String> {
    model.inputs().iter().map(|port| &port.name).find(|name| name.rsplit('/').next() == Some("im_info"))
}

pub(super) fn port<'m>(model: &'m Model, name: &str) -> Option<&'m Port> {
    model.inputs().iter().find(|port| port.name == name)
}

/// The size of that name among the model's inputs, unless an input has the name too.
fn named_size(model: &Model, name: &str) -> Option<Dim> {
    if port(model, name).is_some() {
        return None;
    }
    let mut dims = model.inputs().iter().filter_map(|input| model.0.declared_dims(&input.name)).flatten().copied();
    dims.find(|dim| dim.is_symbolic() && dim.to_string() == name)
}

/// Values from zero to one that differ from their neighbours.
fn invented(model: &Model, name: &str, shape: &[usize]) -> Result<Tensor> {
    let mut tensor = Tensor::zeros(DType::F32, shape)?;
    tensor
        .as_mut_slice::<f32>()?
        .iter_mut()
        .enumerate()
        .for_each(|(index, value)| *value = (index * 97 % 251) as f32 / 251.0);
    Ok(tensor.cast(port(model, name).and_then(|port| port.dtype).unwrap_or(DType::F32))?)
}

impl InputOptions {
    /// The files that are named by `--input`.
    pub fn named_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.named.iter().map(|(_, path)| path)
    }

    /// The inputs that the options give, and then those in `files`, which fill the open inputs in order.
    pub fn feeds(&self, model: &Model, files: &[PathBuf]) -> Result<Feeds> {
        let mut feeds = Feeds::default();
        let mut shares_sizes = false;
        for (name, shape) in &self.shapes {
            if let Some(dim) = name.as_deref().and_then(|name| named_size(model, name)) {
                ensure!(shape.len() == 1, "{dim} is one size, but it is given the shape {shape:?}");
                feeds.sizes.insert(dim, shape[0]);
                shares_sizes = true;
            } else {
                feeds.add(model, name.as_deref(), |_, name| invented(model, name, shape))?;
                shares_sizes |= name.is_none();
            }
        }
        let named = self.named.iter().map(|(name, path)| (Some(name.as_str()), path));
        named
            .chain(files.iter().map(|path| (None, path)))
            .try_for_each(|(name, path)| self.read(&mut feeds, model, name, path))?;
        if shares_sizes {
            feeds.share_sizes(model)?;
        }
        feeds.describe_images(model)?;
        Ok(feeds)
    }

    fn read(&self, feeds: &mut Feeds, model: &Model, name: Option<&str>, path: &Path) -> Result<()> {
        let content = Content::of_file(path).map_err(file_error)?;
        if content == Content::Picture {
            return feeds.add(model, name, |feeds, name| {
                let (tensor, picture) = self.preprocessing.tensor(path, model, feeds, name)?;
                feeds.picture = Some(picture);
                Ok(tensor)
            });
        }
        let applies = name.is_some() || !self.preprocessing.is_given();
        ensure!(applies, "{}: it is no image, so the options for images would not apply", path.display());
        match content {
            Content::Npy => feeds.add(model, name, |_, _| read_npy(path).map_err(file_error)),
            Content::Npz => {
                let arrays = read_npz(path).map_err(file_error)?;
                ensure!(
                    name.is_none() || arrays.len() == 1,
                    "{}: it holds {} arrays, but one is wanted",
                    path.display(),
                    arrays.len()
                );
                // NumPy calls the arrays that were saved without a name `arr_0` and so on.
                arrays.into_iter().try_for_each(|(own, tensor)| {
                    feeds.add(model, name.or((!own.starts_with("arr_")).then_some(&own)), |_, _| Ok(tensor))
                })
            }
            other => Err(file_error(other.instead_of("an image or a NumPy file", path))),
        }
    }
}
