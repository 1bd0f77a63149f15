import re


def row(page, model):
    name = page.locator(".name", has_text=re.compile(f"^{re.escape(model)}(@default)?$"))
    return page.locator("#slots > li", has=name)
