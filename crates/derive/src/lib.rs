//! `#[derive(Arguments)]`. The trait in the runtime crate documents it.

use proc_macro2::{TokenStream, TokenTree};
use quote::quote;
use syn::ext::IdentExt;
use syn::{Data, DeriveInput, Error, Field, LitStr, Result};

/// Reads each field of a struct from the operator argument of the same name.
#[proc_macro_derive(Arguments, attributes(default, name, flatten, state))]
pub fn derive_arguments(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    expand(&syn::parse_macro_input!(input)).unwrap_or_else(Error::into_compile_error).into()
}

fn expand(input: &DeriveInput) -> Result<TokenStream> {
    let Data::Struct(data) = &input.data else { return Err(Error::new_spanned(input, "arguments must be a struct")) };
    let (readers, descriptions): (Vec<_>, Vec<_>) = data.fields.iter().map(expand_field).collect::<Result<_>>()?;
    let (name, members) = (&input.ident, data.fields.members());
    let kind = name.to_string();
    let (generics, parameters, bounds) = input.generics.split_for_impl();
    Ok(quote! {
        impl #generics ::demitasse_runtime::Arguments for #name #parameters #bounds {
            const NAME: &'static str = #kind;

            fn parse(definition: &::demitasse_runtime::OperatorDef) -> ::demitasse_runtime::Result<Self> {
                Ok(Self { #(#members: #readers),* })
            }

            fn describe(list: &mut Vec<::demitasse_runtime::ArgumentInfo>) {
                #(#descriptions)*
            }
        }
    })
}

/// The expression that reads a field, and the statement that describes it.
fn expand_field(field: &Field) -> Result<(TokenStream, TokenStream)> {
    let attribute = |name: &str| field.attrs.iter().find(|attribute| attribute.path().is_ident(name));
    let kind = &field.ty;
    if attribute("state").is_some() {
        return Ok((quote!(Default::default()), quote!()));
    }
    if attribute("flatten").is_some() {
        let arguments = quote!(<#kind as ::demitasse_runtime::Arguments>);
        return Ok((quote!(#arguments::parse(definition)?), quote!(#arguments::describe(list);)));
    }
    let name = match (attribute("name"), &field.ident) {
        (Some(attribute), _) => attribute.parse_args::<LitStr>()?.value(),
        (None, Some(ident)) => ident.unraw().to_string(),
        (None, None) => return Err(Error::new_spanned(field, "an argument needs a name")),
    };
    let (default, shown) =
        match attribute("default").map(|attribute| attribute.parse_args::<TokenStream>()).transpose()? {
            None => (quote!(<#kind as ::demitasse_runtime::FromArgument>::absent()), quote!(None)),
            Some(value) => {
                let is_text = matches!(value.clone().into_iter().next(), Some(TokenTree::Literal(literal))
                if literal.to_string().starts_with('"'));
                let shown = value.to_string().replace(' ', "");
                (if is_text { quote!(Some(#value.into())) } else { quote!(Some(#value)) }, quote!(Some(#shown)))
            }
        };
    Ok((
        quote!(::demitasse_runtime::read_argument::<#kind>(definition, #name, #default)?),
        quote!(list.push(::demitasse_runtime::ArgumentInfo::of::<#kind>(#name, #shown));),
    ))
}
