"""Answers SGLang's own `/weights_checker` with Weighbridge's checker."""
