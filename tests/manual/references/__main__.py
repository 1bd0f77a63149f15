from tests.manual.references import pages

for page, text in pages():
    page.write_text(text)
