//! Caffe2's schema in the form that other protobuf libraries build their classes from.

use crate::schema::FieldSchema;
use crate::{ENUMS, MESSAGES, Message};

// The part of protobuf's own `descriptor.proto` that is needed here.
messages! {
    FileDescriptor {
        1 name: Option<String>,
        2 package: Option<String>,
        4 message_type: Vec<MessageDescriptor>,
        5 enum_type: Vec<EnumDescriptor>,
    }
    MessageDescriptor {
        1 name: Option<String>,
        2 field: Vec<FieldDescriptor>,
        3 nested_type: Vec<MessageDescriptor>,
        4 enum_type: Vec<EnumDescriptor>,
    }
    FieldDescriptor {
        1 name: Option<String>,
        3 number: Option<u32>,
        4 label: Option<i32>,
        5 r#type: Option<i32>,
        6 type_name: Option<String>,
        7 default_value: Option<String>,
        8 options: Option<FieldOptions>,
    }
    FieldOptions {
        2 packed: Option<bool>,
    }
    EnumDescriptor {
        1 name: Option<String>,
        2 value: Vec<EnumValueDescriptor>,
    }
    EnumValueDescriptor {
        1 name: Option<String>,
        2 number: Option<i32>,
    }
}

const OPTIONAL: i32 = 1;
const REQUIRED: i32 = 2;
const REPEATED: i32 = 3;
const HIGHEST_NUMBER: u32 = (1 << 29) - 1;

/// Caffe2's messages as a serialized `google.protobuf.FileDescriptorProto`.
pub fn file_descriptor() -> Vec<u8> {
    let file = FileDescriptor {
        name: Some("caffe2/proto/caffe2.proto".into()),
        package: Some("caffe2".into()),
        message_type: messages_in(""),
        enum_type: enums_in(""),
        unknown: Vec::new(),
    };
    file.encode()
}

/// The last part of a dotted name, if the rest is `parent`.
fn name_in(parent: &str, full_name: &str) -> Option<String> {
    let (owner, name) = full_name.rsplit_once('.').unwrap_or(("", full_name));
    (owner == parent).then(|| name.to_owned())
}

fn messages_in(parent: &str) -> Vec<MessageDescriptor> {
    let described =
        MESSAGES.iter().chain(crate::metanet::MESSAGES).chain(crate::hierarchy::MESSAGES).filter_map(|message| {
            Some(MessageDescriptor {
                name: Some(name_in(parent, message.name)?),
                field: message.fields.iter().flat_map(describe_with_alias).collect(),
                nested_type: messages_in(message.name),
                enum_type: enums_in(message.name),
                unknown: Vec::new(),
            })
        });
    described.collect()
}

fn enums_in(parent: &str) -> Vec<EnumDescriptor> {
    let describe_value = |&(name, number): &(&str, i32)| EnumValueDescriptor {
        name: Some(name.into()),
        number: Some(number),
        unknown: Vec::new(),
    };
    let described = ENUMS.iter().filter_map(|enumeration| {
        let name = Some(name_in(parent, enumeration.name)?);
        Some(EnumDescriptor {
            name,
            value: enumeration.values.iter().map(describe_value).collect(),
            unknown: Vec::new(),
        })
    });
    described.collect()
}

/// Other libraries' text parsers accept only declared names, so an alias is declared too, under a number of its own.
fn describe_with_alias(field: &FieldSchema) -> impl Iterator<Item = FieldDescriptor> {
    let described = describe_field(field);
    let number = Some(HIGHEST_NUMBER - field.number);
    let alias = field.alias.map(|name| FieldDescriptor { name: Some(name.into()), number, ..described.clone() });
    std::iter::once(described).chain(alias)
}

fn describe_field(field: &FieldSchema) -> FieldDescriptor {
    let type_name = field.enumeration.map_or(field.message, |enumeration| enumeration.name);
    FieldDescriptor {
        name: Some(field.name().into()),
        number: Some(field.number),
        label: Some(match (field.repeated, field.required) {
            (true, _) => REPEATED,
            (false, true) => REQUIRED,
            (false, false) => OPTIONAL,
        }),
        r#type: Some(field.kind as i32),
        type_name: (!type_name.is_empty()).then(|| format!(".caffe2.{type_name}")),
        default_value: field.default.map(Into::into),
        options: field.packed.then(|| FieldOptions { packed: Some(true), unknown: Vec::new() }),
        unknown: Vec::new(),
    }
}
