//! The text format without a schema, for messages whose fields differ from one program to the next.

use crate::Result;
use crate::lexer::Lexer;
use crate::strings::string_from_bytes;
use crate::wire::NESTING_LIMIT;

/// The value of one field of a [`TextMessage`].
#[derive(Clone, Debug)]
pub enum TextValue {
    /// A number, a bool or the name of an enumeration's value, as it was written.
    Word(String),
    /// A quoted string.
    String(String),
    /// A nested message.
    Message(TextMessage),
}

/// A message as its fields in order. A repeated field has an entry for each value.
#[derive(Clone, Debug, Default)]
pub struct TextMessage(pub Vec<(String, TextValue)>);

impl TextMessage {
    /// Adds the fields of a text. After an error, the message holds those that were begun before it.
    pub fn merge(&mut self, text: &str) -> Result<()> {
        let mut lexer = Lexer::new(text);
        while !lexer.at_end() {
            self.parse_field(&mut lexer)?;
        }
        Ok(())
    }

    fn parse_field(&mut self, lexer: &mut Lexer) -> Result<()> {
        let name = lexer.word();
        if name.is_empty() {
            return Err(lexer.expected("the name of a field"));
        }
        lexer.eat(':');
        if !lexer.eat('[') {
            self.parse_value(name, lexer)?;
        } else {
            while !lexer.eat(']') {
                self.parse_value(name, lexer)?;
                lexer.eat(',');
            }
        }
        _ = lexer.eat(',') || lexer.eat(';');
        Ok(())
    }

    fn parse_value(&mut self, name: &str, lexer: &mut Lexer) -> Result<()> {
        let start = *lexer;
        self.0.try_reserve(1)?;
        let Some((_, closer)) = [('{', '}'), ('<', '>')].into_iter().find(|&(opener, _)| lexer.eat(opener)) else {
            let value = match lexer.word() {
                "" => TextValue::String(string_from_bytes(&lexer.string()?)),
                word => TextValue::Word(word.into()),
            };
            self.0.push((name.into(), value));
            return Ok(());
        };
        if lexer.depth == NESTING_LIMIT {
            return Err(start.error(format!("messages are nested more than {NESTING_LIMIT} deep")));
        }
        lexer.depth += 1;
        let mut nested = Self::default();
        let mut outcome = Ok(());
        while outcome.is_ok() && !lexer.eat(closer) {
            outcome = if lexer.at_end() {
                Err(start.error(format!("this \"{name:.40}\" is never closed with '{closer}'")))
            } else {
                nested.parse_field(lexer)
            };
        }
        lexer.depth -= 1;
        self.0.push((name.into(), TextValue::Message(nested)));
        outcome
    }

    /// The values of a field.
    pub fn values<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a TextValue> {
        self.0.iter().filter(move |(field, _)| field == name).map(|(_, value)| value)
    }
}
