"""The part of cumm that programs import beside spconv: `cumm.tensorview`. It is not the cumm project."""
